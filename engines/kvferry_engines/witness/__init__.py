"""Models without weights, whose every output token is the share of wrong rows in their cache.

A row is a hash of its cache's name and of all tokens up to its own, so every rank of every engine
knows what each of its rows should hold. The witness finds rows from vLLM's own block tables and
shares no code with the connectors, which makes it their oracle.
"""

from pathlib import Path

ARCHITECTURE = "KvferryWitness"
NAMES = ("witness-glm", "witness-v4")
# Tokens 0 to 255 are bytes. Then come " 0%" to " 100%", which are all that a witness ever says.
ZERO_PERCENT_TOKEN = 256


def folder(name: str) -> Path | None:
    """The model folder to give vLLM for a witness's name, or None for any other model."""
    return Path(__file__).with_name(name) if name in NAMES else None
