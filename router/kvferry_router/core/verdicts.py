"""Tells a bad transfer from a weak model and from chance, by the answers to canaries."""

import math
from enum import StrEnum, auto

# How often a healthy pair may be convicted, for each canary.
_FALSE_CONVICTIONS = 1e-6
_MIN_LEAD = 3
_MAX_NOISE = 0.3
# Until canaries say otherwise, a model is taken to miss one in this many by chance.
_PRIOR_CANARIES = 20


class Answer(StrEnum):
    RIGHT = auto()
    # Wrong through the pair, and right on the decode engine alone.
    WRONG = auto()
    # Wrong both ways, which says nothing about the transfer.
    BEYOND_MODEL = auto()


class Noise:
    """How often a pair that was then cleared gave a wrong answer."""

    def __init__(self) -> None:
        self._num_wrong, self._num_right = 1, _PRIOR_CANARIES

    def add(self, answers: list[Answer]) -> None:
        self._num_wrong += answers.count(Answer.WRONG)
        self._num_right += answers.count(Answer.RIGHT)

    @property
    def lead_to_convict(self) -> int:
        """Chance reaches a lead of k with the odds of one wrong answer to the power of k."""
        odds = min(self._num_wrong / self._num_right, _MAX_NOISE)
        return max(math.ceil(math.log(_FALSE_CONVICTIONS, odds)), _MIN_LEAD)


def is_guilty(answers: list[Answer], lead_to_convict: int) -> bool | None:
    """None while more answers are needed."""
    lead = answers.count(Answer.WRONG) - answers.count(Answer.RIGHT)
    if lead >= lead_to_convict:
        return True
    return False if lead <= 0 or len(answers) >= 6 * lead_to_convict else None
