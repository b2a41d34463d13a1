"""Finds the concurrency past which a deployment misses its targets, or stops gaining."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

Measure = Callable[[int], float | None]  # Throughput at a concurrency, or None for a miss.


@dataclass(frozen=True)
class Knee:
    concurrency: int | None
    reason: str


def find_knee(measure: Measure, step: int, limit: int, min_gain: float) -> Knee:
    """Doubles from `step`, then bisects down to it. No concurrency is measured twice."""

    def is_short_of(rate: float, concurrency: int) -> bool:
        return (measure(concurrency) or 0) < rate

    lower = low = 0
    low_rate, high = 0.0, min(step, limit)
    while (rate := measure(high)) is not None:
        # The last stride may be less than a doubling, and then so is the gain to expect.
        if low and rate < low_rate * (1 + min_gain * math.log2(high / low)):
            enough = low_rate * (1 - min(min_gain, step / low / 2))
            _, knee = _bisect(partial(is_short_of, enough), lower, low, step)
            # If throughput still rose at `low`, the little that is left lies just above it.
            above = int(low * rate / low_rate) // step * step
            if knee == low < above < high and not is_short_of(low_rate, above):
                knee = above
            return Knee(knee, f"concurrency {high} gained less than {min_gain:.0%}")
        if high == limit:
            return Knee(limit, f"the limit of {limit} was reached")
        lower, low, low_rate, high = low, high, rate, min(2 * high, limit)
    low, high = _bisect(lambda c: measure(c) is not None, low, high, step if low else 1)
    return Knee(low or None, f"concurrency {high} missed a target or failed a request")


def _bisect(is_below: Callable[[int], bool], low: int, high: int, step: int) -> tuple[int, int]:
    while high - low > step:
        middle = low + max((high - low) // step // 2, 1) * step
        low, high = (middle, high) if is_below(middle) else (low, middle)
    return low, high
