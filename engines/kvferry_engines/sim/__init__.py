"""A simulated vLLM: the same flags and HTTP protocols, with no weights and no accelerator."""
