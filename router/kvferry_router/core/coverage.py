"""Which ranks the next canary goes through, how long it is, and when it goes."""

import math
from collections import deque
from collections.abc import Collection

from kvferry_router.core.fleet import Fleet, Rank

# Every rank is reached in this time. The promise is 15 minutes, and a canary takes time too.
_ROUND_S = 780.0
# Shares of the prefill pool's time: what canaries take if a round allows it, and at most.
_USUAL_SHARE, _MAX_SHARE = 0.005, 0.008
_MIN_GAP_S = 5.0
_MIN_TOKENS, _FIRST_TOKENS = 128, 512
_CHUNKS = 2.25
_USUAL_BATCH_TOKENS = 8192


class Coverage:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        # Recent prefills: seconds, and tokens. The quickest waited for nothing.
        self._prefills: deque[tuple[float, int]] = deque(maxlen=16)
        # The length at which the model still finds a needle.
        self._reach_tokens: float = _FIRST_TOKENS

    @property
    def ranks(self) -> list[Rank]:
        decodes = (r for r in self._fleet.decode_ranks if r.engine.record.role == "decode")
        return [*self._fleet.prefill_ranks, *decodes]

    def age_s(self, now_s: float) -> float:
        """Since the rank that has waited longest had a canary, or came into service."""
        return max((now_s - (r.canary_s or r.engine.up_since_s) for r in self.ranks), default=0.0)

    def next_ranks(self, busy: Collection[Rank]) -> tuple[Rank, Rank] | None:
        """The rank that has waited longest, with the partner that it has had least recently."""
        fleet = self._fleet
        ranks = sorted((r for r in self.ranks if r not in busy), key=lambda rank: rank.canary_s)

        def last_canary_s(pairing: tuple[Rank, Rank]) -> float:
            pair = fleet.pairs.get((pairing[0].engine, pairing[1].engine))
            return pair.canary_s if pair else 0.0

        for rank in ranks:
            role = rank.engine.record.role
            others = (other for other in ranks if other.engine.record.role != role)
            pairings = ((rank, other) if role == "prefill" else (other, rank) for other in others)
            usable = [(p, d) for p, d in pairings if fleet.can_hand_off(p.engine, d.engine)]
            if usable:
                return min(usable, key=last_canary_s)
        return None

    def num_tokens(self, prefill: Rank, decode: Rank) -> int:
        """Several of P's chunks, as far as the budget, the model and its context allow."""
        batch_tokens = prefill.engine.record.max_batched_tokens or _USUAL_BATCH_TOKENS
        wanted = min(_CHUNKS * batch_tokens, self._reach_tokens)
        if self._prefills:
            allowed_s = _MAX_SHARE * len(self._fleet.prefill_ranks) * self._longest_gap_s
            wanted = min(wanted, allowed_s / min(s / tokens for s, tokens in self._prefills))
        contexts = (0.75 * (rank.engine.max_model_len or math.inf) for rank in (prefill, decode))
        return int(min(max(wanted, _MIN_TOKENS), *contexts))

    @property
    def gap_s(self) -> float:
        cost_s = self._prefills[-1][0] if self._prefills else 0.0
        affordable_s = cost_s / _USUAL_SHARE / max(len(self._fleet.prefill_ranks), 1)
        return min(max(affordable_s, _MIN_GAP_S), self._longest_gap_s)

    def note_prefill(self, duration_s: float, num_tokens: int) -> None:
        self._prefills.append((max(duration_s, 1e-6), num_tokens))

    def note_found(self, num_tokens: int) -> None:
        self._reach_tokens = max(self._reach_tokens, 4 * num_tokens)

    def note_beyond_model(self, num_tokens: int) -> None:
        self._reach_tokens = num_tokens / 2

    @property
    def _longest_gap_s(self) -> float:
        return _ROUND_S / max(len(self.ranks), 1)
