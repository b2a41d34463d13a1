"""The rates at which each pool would be busy all of the time, under perfect placement."""

import statistics
from dataclasses import dataclass

from kvferry.bench import Workload
from kvferry.bench.workloads import BLOCK_TOKENS
from kvferry_engines.sim.timing import Timing
from tests.support.pools import Shape

_BATCH_TOKENS = 8192


@dataclass(frozen=True)
class Ceiling:
    # A request's share of a prefill rank's time, and of a decode rank's.
    prefill_s: float
    decode_s: float
    requests_per_s: float
    # The sessions that are live at that rate, if none has to wait.
    num_sessions: float


def ceiling(shape: Shape, workload: Workload, tpot_s: float) -> Ceiling:
    """Each distinct block is computed once, in a full batch. D is as full as it may be,
    and holds once what all prompts share.
    """
    timing, seen, prefills_s = Timing(**shape.timing), set[int](), []
    turns = [turn for session in workload.sessions for turn in session.turns]
    token_s = timing.prefill_token_s + timing.prefill_base_s / _BATCH_TOKENS
    for turn in turns:
        total = turn.num_input_tokens
        blocks = turn.blocks[: total // BLOCK_TOKENS]
        cached = BLOCK_TOKENS * sum(block in seen for block in blocks)
        seen.update(blocks)
        prefills_s.append((total - cached) * (token_s + timing.attention_s * (total + cached) / 2))
    outputs = [turn.num_output_tokens for turn in turns]
    contexts = [turn.num_input_tokens + turn.num_output_tokens / 2 for turn in turns]
    context = statistics.fmean(contexts, outputs)
    columns = zip(*(turn.blocks for turn in turns), strict=False)
    shared = BLOCK_TOKENS * sum(len(set(column)) == 1 for column in columns)
    fitting = max((shape.cache_tokens - shared) / (context - shared), 1)
    counts = (*range(1, int(fitting) + 1), fitting)
    streams = max(count for count in counts if timing.tpot_s(count, context) <= tpot_s)
    prefill_s = statistics.fmean(prefills_s)
    decode_s = statistics.fmean(outputs) * timing.tpot_s(streams, context) / streams
    rate = min(shape.num_prefills / prefill_s, shape.num_decodes / decode_s)
    turn_s = statistics.fmean(turn.pause_s for turn in turns) + prefill_s + decode_s * streams
    return Ceiling(prefill_s, decode_s, rate, rate * turn_s)
