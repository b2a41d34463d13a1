"""Fits the timing model to what `kvferry bench` measured on a topology as it is written."""

import statistics
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kvferry.bench import Outcome
from kvferry.sweep.results import ResultError, load
from kvferry_engines.sim.timing import Timing

_PREFILL = ("prefill_base_s", "prefill_token_s", "attention_s", "expert_token_s", "request_s")
_DECODE = ("decode_step_s", "decode_sequence_s", "context_token_s")


class _Bench(msgspec.Struct):
    duration_s: float
    requests: list[Outcome]


@dataclass(frozen=True)
class Sample:
    """One run. `num_streams` is the mean over the whole deployment."""

    served: list[Outcome]
    num_streams: float


def read_sample(path: Path) -> Sample:
    file = path / "bench.json" if path.is_dir() else path
    if not file.is_file():
        raise ResultError(f"{file} does not exist. Give the folder that `kvferry bench` wrote.")
    bench = load(file, _Bench)
    served = [o for o in bench.requests if o.error is None and o.ttft_s and o.tpot_s]
    if not served or bench.duration_s <= 0:
        raise ResultError(f"{file} has no request that was served with two tokens or more.")
    return Sample(served, sum(o.latency_s - (o.ttft_s or 0) for o in served) / bench.duration_s)


def fit(timing: Timing, samples: list[Sample], batch_tokens: int, num_decode_ranks: int) -> Timing:
    timing = _fit_decode(timing, samples, num_decode_ranks)
    # The quickest cold prompts are those that waited for nothing.
    ratios = sorted(
        ((o.ttft_s or 0) - _handoff_s(timing, o))
        / (timing.lone_ttft_s(o.num_input_tokens, batch_tokens) - _handoff_s(timing, o))
        for sample in samples
        for o in sample.served
        if (o.num_cached_tokens or 0) < o.num_input_tokens / 10
    )
    if not (ratios := [ratio for ratio in ratios if ratio > 0]):
        raise ResultError("the results have no cold prompt. Run `kvferry bench --concurrency 1`.")
    return _scaled(timing, _PREFILL, ratios[len(ratios) // 50])


def _handoff_s(timing: Timing, outcome: Outcome) -> float:
    return timing.transfer_s(outcome.num_input_tokens) + timing.decode_s(
        1, outcome.num_input_tokens
    )


def _fit_decode(timing: Timing, samples: list[Sample], num_ranks: int) -> Timing:
    """Runs at different loads give a line. One run only scales the model's."""
    loads = [max(sample.num_streams / num_ranks, 1.0) for sample in samples]
    tpots_s = [statistics.median(o.tpot_s or 0 for o in sample.served) for sample in samples]
    if max(loads) > 2 * min(loads):
        slope_s, step_s = statistics.linear_regression(loads, tpots_s)
        if slope_s > 0 and step_s > 0:
            per_step = timing.tokens_per_step * timing.speed
            line = zip(_DECODE, (step_s * per_step, slope_s * per_step, 0.0), strict=True)
            return timing.model_copy(update=dict(line))
    load, tpot_s, sample = max(zip(loads, tpots_s, samples, strict=True), key=lambda run: run[0])
    context_tokens = statistics.fmean(o.num_input_tokens for o in sample.served)
    return _scaled(timing, _DECODE, tpot_s / timing.tpot_s(round(load), context_tokens))


def _scaled(timing: Timing, names: tuple[str, ...], factor: float) -> Timing:
    return timing.model_copy(update={name: getattr(timing, name) * factor for name in names})
