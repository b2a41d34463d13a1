"""vLLM flags, read from keys and from raw arguments into one form."""
