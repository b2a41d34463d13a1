"""The one thing that the simulated model is good at: repeating codes that it was told."""

import re
from collections.abc import Sequence

from kvferry_engines.sim import model

_QUESTION_TOKENS = 100


def recall(prompt: Sequence[int]) -> list[int]:
    """The whole answer to a prompt that ends by asking for secret codes, or else nothing."""
    if b"secret code" not in model.pack(prompt[-_QUESTION_TOKENS:]):
        return []
    codes = re.findall(r"secret code of the \w+ is( \d+)", model.decode(prompt))
    return model.encode(",".join(codes))
