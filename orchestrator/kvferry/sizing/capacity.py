"""What one replica can serve within the targets, in closed form."""

import bisect
import math
from dataclasses import dataclass

from kvferry_engines.sim.timing import Batch, Timing
from kvferry_router.record import Role


@dataclass(frozen=True)
class Demand:
    input_tokens: int
    output_tokens: int
    ttft_s: float = math.inf
    tpot_s: float = math.inf


@dataclass(frozen=True)
class Engine:
    """The figures other than `dp` are those of one DP rank."""

    role: Role
    timing: Timing
    dp: int
    steps_together: bool
    batch_tokens: int
    max_sequences: int
    cache_tokens: float
    num_drafts: int = 0


@dataclass(frozen=True)
class Capacity:
    requests_per_s: float
    concurrency: int  # The requests in flight at that rate.
    limit: str


def capacity(engine: Engine, demand: Demand) -> Capacity:
    if engine.role != "decode" and _lone_ttft_s(engine, demand) > demand.ttft_s:
        return Capacity(0.0, 0, "a lone prompt misses the TTFT target")
    return (_prefilling if engine.role == "prefill" else _decoding)(engine, demand)


def _lone_ttft_s(engine: Engine, demand: Demand) -> float:
    return engine.timing.lone_ttft_s(demand.input_tokens, engine.batch_tokens)


def _prefill_s(engine: Engine, demand: Demand, num_prompts: int) -> float:
    """For prompts that a rank takes together. They fill its steps, so a step's fixed cost is
    shared among the prompts in it."""
    batch = Batch()
    for _ in range(num_prompts):
        batch.add_prefill(demand.input_tokens, 0)
    timing, ranks = engine.timing, min(engine.dp, 2) if engine.steps_together else 1
    num_steps = max(batch.num_prefill_tokens / engine.batch_tokens, 1)
    return timing.step_s([batch] * ranks) + (num_steps - 1) * timing.prefill_base_s / timing.speed


def _prefilling(engine: Engine, demand: Demand) -> Capacity:
    fit = min(engine.batch_tokens // demand.input_tokens, engine.max_sequences)
    # A prompt waits for the step in progress, and then for its own.
    room_s = demand.ttft_s - _lone_ttft_s(engine, demand) + _prefill_s(engine, demand, 1)
    timely = bisect.bisect(
        range(1, fit + 1), room_s, key=lambda n: 2 * _prefill_s(engine, demand, n)
    )
    num_prompts = max(timely, 1)
    rate = engine.dp * num_prompts / _prefill_s(engine, demand, num_prompts)
    return Capacity(rate, engine.dp * num_prompts, "TTFT" if timely < fit else "compute")


def _decoding(engine: Engine, demand: Demand) -> Capacity:
    context_tokens = demand.input_tokens + demand.output_tokens / 2
    own_prefill_s = _prefill_s(engine, demand, 1) if engine.role == "aggregated" else 0.0

    def tpot_s(num_sequences: int) -> float:
        """While a sequence lives, as many others start, and their prefills hold it up."""
        stalls_s = num_sequences * own_prefill_s / demand.output_tokens
        return engine.timing.tpot_s(num_sequences, context_tokens) + stalls_s

    limits = {
        "max-num-seqs": engine.max_sequences,
        "max-num-batched-tokens": engine.batch_tokens // (1 + engine.num_drafts),
        "KV cache": int(
            min(engine.cache_tokens / (demand.input_tokens + demand.output_tokens), 1e9)
        ),
        "TPOT": bisect.bisect(range(1, engine.max_sequences + 1), demand.tpot_s, key=tpot_s),
    }
    limit = min(limits, key=limits.__getitem__)
    if not (num_sequences := limits[limit]):
        return Capacity(0.0, 0, f"{limit} allows no request")
    rate = engine.dp * num_sequences / (demand.output_tokens * tpot_s(num_sequences))
    return Capacity(rate, engine.dp * num_sequences, limit)
