"""Faults that a test can turn on in a running engine, through `PUT /sim/faults`."""

import msgspec


class Faults(msgspec.Struct, forbid_unknown_fields=True):
    # No step is taken, while /health still answers 200.
    stalled: bool = False
    health_delay_s: float = 0.0
    # Side-channel ports of the prefill ranks from which a transfer fails, or arrives wrong.
    broken_links: list[int] = []
    scrambled_links: list[int] = []
    # The share of needle questions that the model gets wrong by chance.
    forgets: float = 0.0
