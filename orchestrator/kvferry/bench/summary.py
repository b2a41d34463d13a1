"""What a run measured. `msgspec.to_builtins` and `msgspec.convert` carry it to JSON and back."""

import bisect
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from kvferry_router.settings import RouterOptions

# Goodput is the highest rate at which this share of requests meets the targets.
REQUIRED_SHARE = 0.9


@dataclass(slots=True)
class Outcome:
    """One request. `sent_s` counts from the start of the run."""

    sent_s: float
    num_input_tokens: int
    num_output_tokens: int = 0
    num_cached_tokens: int | None = None
    status: int = 0
    error: str | None = None
    ttft_s: float | None = None
    latency_s: float = 0.0

    @property
    def tpot_s(self) -> float | None:
        if self.ttft_s is None or self.num_output_tokens < 2:
            return None
        return (self.latency_s - self.ttft_s) / (self.num_output_tokens - 1)


@dataclass(frozen=True)
class Targets:
    """`ttft_times` is a multiple of a lone cold prefill, read off the points in `lone_ttft_s`."""

    ttft_s: float | None = None
    tpot_s: float | None = None
    ttft_times: float | None = None
    lone_ttft_s: Sequence[tuple[int, float]] = ()

    @classmethod
    def of(cls, ttft_slo: str | float | None, tpot_slo: str | float | None) -> Targets:
        """From the forms that the router takes."""
        options = RouterOptions.model_validate({"ttft_slo": ttft_slo, "tpot_slo": tpot_slo})
        ttft_s, ttft_times = options.ttft_target
        return cls(ttft_s, options.tpot_slo, ttft_times)

    def ttft_limit_s(self, num_tokens: int) -> float:
        if self.ttft_times is None:
            return self.ttft_s or math.inf
        points = self.lone_ttft_s
        at = min(max(bisect.bisect(points, (num_tokens, 0)), 1), len(points) - 1)
        (x0, y0), (x1, y1) = points[at - 1], points[at]
        return self.ttft_times * max(y0 + (y1 - y0) * (num_tokens - x0) / (x1 - x0), points[0][1])

    def are_met(self, outcome: Outcome) -> bool:
        return (
            outcome.error is None
            and (outcome.ttft_s or 0) <= self.ttft_limit_s(outcome.num_input_tokens)
            and (outcome.tpot_s or 0) <= (self.tpot_s or math.inf)
        )


@dataclass(frozen=True)
class Spread:
    """Percentiles are nearest-rank."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float

    @classmethod
    def of(cls, values: Iterable[float | None]) -> Spread | None:
        known = sorted(value for value in values if value is not None)
        if not known:
            return None
        ranks = (known[math.ceil(share * len(known)) - 1] for share in (0.5, 0.9, 0.99, 1))
        return cls(statistics.fmean(known), *ranks)


@dataclass(frozen=True)
class Summary:
    """Rates are over the whole run. A request that is rejected or fails misses the targets."""

    workload: str
    model: str
    concurrency: int | None
    offered_requests_per_s: float | None
    targets: Targets
    duration_s: float
    num_requests: int
    num_rejected: int
    num_failed: int
    ttft_s: Spread | None
    tpot_s: Spread | None
    latency_s: Spread | None
    rejection_s: Spread | None
    requests_per_s: float
    input_tokens_per_s: float
    output_tokens_per_s: float
    cached_share: float | None
    good_share: float
    good_requests_per_s: float
    # The latest that the client itself sent a request. If it is large, so is the error.
    max_send_lag_s: float = 0.0
    errors: dict[str, int] = field(default_factory=dict)
    format: Literal[1] = 1

    @property
    def meets_targets(self) -> bool:
        return self.good_share >= REQUIRED_SHARE


@dataclass(frozen=True)
class Run:
    workload: str
    model: str
    concurrency: int | None
    offered_requests_per_s: float | None
    outcomes: list[Outcome]
    max_send_lag_s: float = 0.0

    def summary(self, targets: Targets) -> Summary:
        outcomes = self.outcomes
        served = [o for o in outcomes if o.error is None]
        rejected = [o for o in outcomes if o.status == 429]
        errors = Counter(o.error for o in outcomes if o.error and o.status != 429)
        duration_s = max(max(o.sent_s + o.latency_s for o in outcomes), 1e-9)
        num_good = sum(map(targets.are_met, served))
        num_input = sum(o.num_input_tokens for o in served)
        hits = [o.num_cached_tokens for o in served if o.num_cached_tokens is not None]
        return Summary(
            workload=self.workload,
            model=self.model,
            concurrency=self.concurrency,
            offered_requests_per_s=self.offered_requests_per_s,
            targets=targets,
            duration_s=duration_s,
            num_requests=len(outcomes),
            num_rejected=len(rejected),
            num_failed=errors.total(),
            ttft_s=Spread.of(o.ttft_s for o in served),
            tpot_s=Spread.of(o.tpot_s for o in served),
            latency_s=Spread.of(o.latency_s for o in served),
            rejection_s=Spread.of(o.latency_s for o in rejected),
            requests_per_s=len(served) / duration_s,
            input_tokens_per_s=num_input / duration_s,
            output_tokens_per_s=sum(o.num_output_tokens for o in served) / duration_s,
            cached_share=sum(hits) / num_input if hits and num_input else None,
            good_share=num_good / len(outcomes),
            good_requests_per_s=num_good / duration_s,
            max_send_lag_s=self.max_send_lag_s,
            errors=dict(errors.most_common(5)),
        )
