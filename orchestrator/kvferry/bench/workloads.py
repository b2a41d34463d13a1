"""What to send and when: sessions of turns, whose prompts are named by blocks."""

import bisect
import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

BLOCK_TOKENS = 512
# Block ids of different sessions lie this far apart.
_SESSION_STRIDE = 1 << 24


@dataclass(frozen=True, slots=True)
class Turn:
    """Prompts that start with the same `blocks` start with the same tokens."""

    num_input_tokens: int
    num_output_tokens: int
    blocks: Sequence[int]
    # From the end of the turn before.
    pause_s: float = 0.0


@dataclass(frozen=True, slots=True)
class Session:
    start_s: float
    turns: Sequence[Turn]


@dataclass(frozen=True)
class Workload:
    """With `concurrency`, that many sessions run at a time and start times are ignored."""

    name: str
    sessions: Sequence[Session]
    concurrency: int | None = None

    @property
    def num_requests(self) -> int:
        return sum(len(session.turns) for session in self.sessions)

    @property
    def rate(self) -> float | None:
        """Requests a second, counting each at the start of its session."""
        span_s = self.sessions[-1].start_s
        return self.num_requests / span_s if span_s and not self.concurrency else None

    def at_rate(self, rate: float) -> Workload:
        """Stretches the arrivals, and keeps their bursts. Sessions without any become Poisson."""
        starts_s = [session.start_s for session in self.sessions]
        if not starts_s[-1]:
            draw = random.Random(0)
            gaps = (draw.expovariate(1) for _ in starts_s[1:])
            starts_s = list(itertools.accumulate(gaps, initial=0.0))
        scale = self.num_requests / rate / (starts_s[-1] or 1)
        sessions = [
            Session(s * scale, x.turns) for s, x in zip(starts_s, self.sessions, strict=True)
        ]
        return Workload(self.name, sessions)

    def at_concurrency(self, concurrency: int) -> Workload:
        return replace(self, concurrency=concurrency)

    def first(self, num_requests: int) -> Workload:
        sessions = []
        for session in self.sessions:
            if num_requests <= 0:
                break
            sessions.append(Session(session.start_s, session.turns[:num_requests]))
            num_requests -= len(session.turns)
        return replace(self, sessions=sessions)


def own_blocks(session: int, num_tokens: int) -> range:
    first = (session + 1) * _SESSION_STRIDE
    return range(first, first + -(-num_tokens // BLOCK_TOKENS))


def uniform(num_requests: int, num_input_tokens: int, num_output_tokens: int) -> Workload:
    """Prompts of one size that share nothing."""
    turns = (
        Turn(num_input_tokens, num_output_tokens, own_blocks(index, num_input_tokens))
        for index in range(num_requests)
    )
    name = f"{num_input_tokens} tokens in, {num_output_tokens} out"
    return Workload(name, [Session(0.0, [turn]) for turn in turns])


@dataclass(frozen=True)
class _Skewed:
    """Log-normal between the quantiles given, and no larger than the last."""

    p50: float
    p90: float
    p99: float

    def draw(self, source: random.Random) -> float:
        scores = [NormalDist().inv_cdf(share) for share in (0.5, 0.9, 0.99)]
        logs = [math.log(value) for value in (self.p50, self.p90, self.p99)]
        score = min(source.gauss(), scores[-1])
        at = min(max(bisect.bisect(scores, score) - 1, 0), 1)
        slope = (logs[at + 1] - logs[at]) / (scores[at + 1] - scores[at])
        return math.exp(logs[at] + slope * (score - scores[at]))


# Published for coding agents: the AgentX runs (lengths) and llm-d's corpus (growth, pauses).
_OUTPUT_TOKENS = _Skewed(413, 2200, 8600)
_PAUSE_S = _Skewed(2, 24, 684)
# 96% of turns reuse at least 90% of their input, so a session has 25 turns on average.
_MEAN_TURNS = 25
# Assumed: the tail of the growth, the shared system prompt, and a first prompt that puts the
# input of all turns near the published 88K / 272K / 675K.
_GROWTH_TOKENS = _Skewed(632, 3000, 12_000)
_FIRST_TOKENS = _Skewed(48_000, 235_000, 640_000)
_SYSTEM_BLOCKS = 16


def agentic(num_requests: int, max_context_tokens: int = 1 << 20, seed: int = 0) -> Workload:
    """Sessions whose prompt grows turn by turn. One that outgrows the context ends."""
    source = random.Random(seed)
    sessions: list[Session] = []
    num_left = num_requests
    while num_left > 0:
        num_turns = 1 + int(source.expovariate(1 / (_MEAN_TURNS - 0.5)))
        num_tokens = min(round(_FIRST_TOKENS.draw(source)), max_context_tokens * 3 // 4)
        blocks = [*range(_SYSTEM_BLOCKS), *own_blocks(len(sessions), max_context_tokens)]
        turns: list[Turn] = []
        while len(turns) < min(num_turns, num_left) and num_tokens < max_context_tokens:
            num_output = min(round(_OUTPUT_TOKENS.draw(source)), max_context_tokens - num_tokens)
            pause_s = _PAUSE_S.draw(source) if turns else 0.0
            turns.append(Turn(num_tokens, max(num_output, 1), blocks, pause_s))
            num_tokens += round(_GROWTH_TOKENS.draw(source))
        sessions.append(Session(0.0, turns))
        num_left -= len(turns)
    return Workload("agentic sessions", sessions)
