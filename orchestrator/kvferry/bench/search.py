"""Finds the highest rate that passes."""

import math
from collections.abc import Callable

_MAX_STEPS = 8


def highest_rate(
    passes: Callable[[float], bool], start: float, step: float = 1.5, precision: float = 0.04
) -> float | None:
    """Steps from `start` until the verdict changes, and then bisects. None if no rate passed."""
    low, high, rate = 0.0, math.inf, start
    for _ in range(_MAX_STEPS):
        low, high = (rate, high) if passes(rate) else (low, rate)
        if low and high < math.inf:
            break
        rate = rate * step if low else rate / step
    while low and low * (1 + precision) < high < math.inf:
        rate = math.sqrt(low * high)
        low, high = (rate, high) if passes(rate) else (low, rate)
    return low or None
