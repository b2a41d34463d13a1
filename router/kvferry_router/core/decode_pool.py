"""The decode ranks: their KV room, their step time, and what a prefill there would do to both."""

import itertools
import math
from dataclasses import dataclass
from operator import attrgetter

from kvferry_router.core.costs import Fit, Mean, PrefillCosts, attended
from kvferry_router.core.fleet import Rank
from kvferry_router.core.holders import Holder, holders_of
from kvferry_router.core.job import Job
from kvferry_router.core.ladder import Ladder
from kvferry_router.core.prefixes import Capacity, Index, Path
from kvferry_router.core.sharing import Sharing

# Without a TPOT target, prefills on D may slow a stream by this much.
_TOLERATED_SLOWDOWN = 1.15
# Of the mean length of an answer: what a stream is counted on to have, and is given room for.
_SHORT_ANSWER, _LONG_ANSWER = 0.3, 1.5
# A prefill on D is at most twice the longest that has been timed there, starting from this.
_FIRST_LOCAL_TOKENS = 1024
# Of the streams that meet the TPOT target. It is a mean over an answer, so a burst may pass them.
_CROWDED, _BURST = 0.5, 1.3
_MIN_TIMED_TOKENS = 8
_MAX_STREAMS_CHECKED = 96
_by_finish = attrgetter("finish_s")


class Group:
    """Ranks that step together, so that a prefill on one stalls the streams of all."""

    __slots__ = ("free_s", "jobs", "stalled_s")

    def __init__(self) -> None:
        self.jobs: dict[Job, None] = {}
        self.free_s = self.stalled_s = 0.0


class DecodeRank(Holder):
    __slots__ = (
        "_counted_s",
        "_stream_seconds",
        "awaited",
        "group",
        "num_streams",
        "room_tokens",
        "sharing",
        "size",
    )

    def __init__(self, rank: Rank, index: Index, shared: Capacity, group: Group) -> None:
        super().__init__(rank, index, shared)
        self.group = group
        self.num_streams = 0
        # The jobs that have room here and have no first token yet.
        self.awaited: dict[Job, None] = {}
        self.sharing = Sharing() if rank.engine.caches_prefixes else None
        # A rank that does not publish its size is never full.
        self.size = self.room_tokens = float(rank.engine.cache_tokens or 1 << 40)
        self._stream_seconds = self._counted_s = 0.0

    def stream_seconds(self, now_s: float) -> float:
        self._stream_seconds += self.num_streams * (now_s - self._counted_s)
        self._counted_s = now_s
        return self._stream_seconds


@dataclass(slots=True)
class LocalOffer:
    rank: DecodeRank
    features: list[float]
    cost_s: float
    stall_s: float
    finish_s: float

    @property
    def num_uncached(self) -> float:
        return self.features[2]


class DecodePool:
    def __init__(self, tpot_slo_s: float | None) -> None:
        self.index = Index()
        self.capacity = Capacity()
        self.by_streams: Ladder[DecodeRank] = Ladder()
        self.by_room: Ladder[DecodeRank] = Ladder()
        self.num_groups = 0
        # Seconds for a token: a constant, and so much for each stream of the rank.
        self.tpot = Fit([0.03, 0.0005], [0.03, 0.002])
        # Seconds to a first token prefilled here: latency, steps, tokens, and tokens attended to.
        self.local = Fit([0.03, 0.1, 1e-4, 1e-10], [0.1, 0.1, 2e-4, 4e-10])
        self.handoff_s = Mean(0.0)
        self.max_local_tokens: float = _FIRST_LOCAL_TOKENS
        self._tpot_slo_s = tpot_slo_s
        self._max_streams = math.inf
        self._full_until_s = -math.inf
        self._answer_tokens = Mean(256)
        self._share_at_limit = Mean(0)
        self._stalled: dict[Group, None] = {}

    def follow(self, costs: PrefillCosts) -> None:
        """Until a prefill has been timed here, it is taken to cost what it costs on P."""
        latency_s, batch_s, _, *per_token = costs.fit.coefficients
        spreads = costs.fit.spreads
        self.local.start_from([latency_s, batch_s, *per_token], [*spreads[:2], *spreads[3:]])
        self.handoff_s.value = self.handoff_s.value or latency_s + batch_s / 2

    def note_full(self, now_s: float) -> None:
        """A job has found no room. That is remembered for as long as an answer takes."""
        self._full_until_s = now_s + self._answer_s(1)

    def is_crowded(self, now_s: float) -> bool:
        """Decode is what limits the fleet, so it has no time to spare for a prefill."""
        return now_s < self._full_until_s or self.by_streams.keys[0] >= _CROWDED * self._max_streams

    @property
    def is_too_slow(self) -> bool:
        """One more stream would miss the TPOT target on any rank, if the load stayed as it is."""
        fewest = self.by_streams.keys[0]
        return fewest >= self._max_streams and self._tpot_s(fewest + 1) > (self._tpot_slo_s or 0)

    def candidates(self, path: Path) -> list[DecodeRank]:
        ranks = holders_of(path, self.by_streams) if path else []
        for rank in (*self.by_streams.items[:2], self.by_room.items[0]):
            if rank not in ranks:
                ranks.append(rank)
        return ranks

    def has_room(
        self, job: Job, rank: DecodeRank, is_burst: bool, now_s: float, ready_s: float | None
    ) -> bool:
        """With `ready_s`, when P will be done, room that is likely to be free by then counts."""
        if not rank.num_streams:
            return True
        if rank.num_streams >= self._max_streams * (_BURST if is_burst else 1):
            return False
        lack = job.num_tokens + self._room_for_answer(job) - rank.room_tokens
        if lack > 0 and rank.sharing:
            lack -= rank.sharing.saving(job.prompt.keys, job.chunk_tokens)
        if lack <= 0 or ready_s is None or not self.tpot.is_trained:
            return lack <= 0
        later = [other for other in rank.awaited if other.decode_began_s > ready_s]
        last_s = max((other.decode_began_s for other in later), default=ready_s)
        lent = sum(other.num_reserved_tokens for other in later)
        return lack <= min(
            self._freed(rank, ready_s - now_s) + lent, self._freed(rank, last_s - now_s)
        )

    def burden_s(self, job: Job, rank: DecodeRank, path: Path, ready_s: float) -> float:
        """The time that the answer would take on this rank, once P is done at `ready_s`."""
        crowding = 1 + (1 - (rank.room_tokens - job.num_tokens) / rank.size) ** 2 / 4
        answer_s = self._answer_s(rank.num_streams + 1)
        num_held = rank.held(path)[0] * job.chunk_tokens if path else 0
        # A prefix that is already there is not sent again, and evicts nothing.
        saving_s = 0.1 * num_held * self.local.coefficients[2]
        return answer_s * crowding + 4 * max(rank.group.free_s - ready_s, 0) - saving_s

    def local_offers(
        self, job: Job, ranks: list[DecodeRank], path: Path, now_s: float, min_cached: float = 0
    ) -> list[LocalOffer]:
        """From the ranks that hold enough of the prompt, soonest first."""
        offers = []
        for rank in ranks:
            num_cached = rank.held(path)[0] * job.chunk_tokens if path else 0
            if num_cached >= min_cached:
                offers.append(self._local_offer(job, rank, num_cached, now_s))
        offers.sort(key=_by_finish)
        return offers

    def _local_offer(
        self, job: Job, rank: DecodeRank, num_cached: float, now_s: float
    ) -> LocalOffer:
        num_uncached = job.num_tokens - num_cached
        budget = rank.rank.engine.record.max_batched_tokens
        num_steps = num_uncached // max(budget - rank.num_streams, 1) + 1 if budget else 1
        features = [1, num_steps, num_uncached, attended(job.num_tokens, num_cached)]
        cost_s = self.local.predict(features)
        latency_s, step_s = self.local.coefficients[:2]
        # The other streams get their tokens in these steps too.
        stall_s = cost_s - latency_s - num_steps * min(step_s, self.tpot.coefficients[0])
        finish_s = max(now_s + latency_s, rank.group.free_s) + cost_s - latency_s
        return LocalOffer(rank, features, cost_s, stall_s, finish_s)

    def is_harmless(self, offer: LocalOffer, now_s: float) -> bool:
        """Whether each stream that it would stall still meets its targets."""
        group = offer.rank.group
        if offer.num_uncached > self.max_local_tokens:
            return False
        if not group.jobs and self._has_others_free(now_s):
            return True
        if not self.tpot.is_trained:
            return not group.jobs
        tpot_s = self._tpot_s(offer.rank.num_streams + 1)
        limit_s = self._tpot_limit_s() or _TOLERATED_SLOWDOWN * tpot_s
        slack_s, stalled_s = limit_s - tpot_s, group.stalled_s + offer.stall_s
        num_short = _SHORT_ANSWER * self._answer_tokens.value
        if (
            offer.finish_s - now_s - offer.cost_s + offer.stall_s
            > slack_s * num_short / _SHORT_ANSWER
        ):
            return False
        runs_to_limit = self._share_at_limit.value > 0.8
        for job in itertools.islice(reversed(group.jobs), _MAX_STREAMS_CHECKED):
            num_tokens = job.prompt.max_tokens or num_short
            if num_tokens > num_short and not runs_to_limit:
                num_made = (now_s - job.first_token_s) / limit_s if job.first_token_s else 0
                num_tokens = min(num_tokens, max(num_short, num_made))
            if job.first_token_s:
                if stalled_s - job.marks[1] > slack_s * (num_tokens - 1):
                    return False
            elif offer.finish_s > job.decode_began_s and not job.is_late:
                held_up_s = min(offer.finish_s - job.decode_began_s, offer.stall_s)
                is_pushed_late = offer.finish_s + self.handoff_s.value > job.deadline_s
                if is_pushed_late or held_up_s > slack_s * num_tokens:
                    return False
        return True

    def book(self, job: Job, rank: DecodeRank, path: Path, ready_s: float, now_s: float) -> None:
        job.decode, job.decode_began_s = rank, ready_s
        job.num_reserved_tokens = job.num_tokens + self._room_for_answer(job)
        num_shared = rank.sharing.add(job.prompt.keys, job.chunk_tokens) if rank.sharing else 0
        job.decode_stay = rank.receive(job, path)
        rank.group.jobs[job] = None
        if job.prefill:
            rank.awaited[job] = None
        self._load(rank, 1, job.num_reserved_tokens - num_shared, now_s)

    def book_local(self, job: Job, offer: LocalOffer, path: Path, now_s: float) -> None:
        group = offer.rank.group
        if group.free_s <= now_s:
            job.local = offer.features
        self.book(job, offer.rank, path, now_s, now_s)
        group.free_s = offer.finish_s
        group.stalled_s += offer.stall_s
        self._stalled[group] = None

    def recount(self, job: Job, num_more_tokens: float, now_s: float) -> None:
        """P has counted the prompt's tokens."""
        assert job.decode
        if abs(num_more_tokens) > 0.01 * job.decode.size:
            num_more_tokens = max(num_more_tokens, -job.num_reserved_tokens)
            job.num_reserved_tokens += num_more_tokens
            self._load(job.decode, 0, num_more_tokens, now_s)

    def note_first_token(self, job: Job, now_s: float) -> None:
        rank, taken_s = job.decode, now_s - job.decode_began_s
        assert rank
        rank.awaited.pop(job, None)
        job.first_token_s, job.marks = now_s, (rank.stream_seconds(now_s), rank.group.stalled_s)
        if job.prefill:
            if rank.group.free_s < job.decode_began_s and rank.room_tokens >= 0:
                self.handoff_s.add(min(taken_s, 4 * self.handoff_s.value or taken_s))
        elif job.local:
            self._learn_local(job, rank, job.local, taken_s)

    def release(self, job: Job, now_s: float) -> None:
        rank, stay, num_output_tokens = job.decode, job.decode_stay, job.num_output_tokens
        assert rank and stay
        if num_output_tokens:
            self._learn_answer(job, rank, num_output_tokens, now_s)
        del rank.group.jobs[job]
        rank.awaited.pop(job, None)
        if not rank.group.jobs:
            rank.group.free_s = min(rank.group.free_s, now_s)
        num_shared = rank.sharing.remove(job.prompt.keys) if rank.sharing else 0
        self._load(rank, -1, num_shared - job.num_reserved_tokens, now_s)
        if job.is_done or job.first_token_s:
            rank.conclude(job, stay, num_output_tokens or 0)
        else:
            rank.take_back(stay)

    def _tpot_s(self, num_streams: float) -> float:
        base_s, stream_s = self.tpot.coefficients
        return base_s + max(stream_s, base_s / 1000) * num_streams

    def _answer_s(self, num_streams: float) -> float:
        return self._answer_tokens.value * self._tpot_s(num_streams)

    def _freed(self, rank: DecodeRank, in_s: float) -> float:
        """The tokens that the streams of a full rank let go of in that time."""
        return rank.size * in_s / (in_s + self._answer_s(rank.num_streams))

    def _tpot_limit_s(self) -> float | None:
        """The target less a margin for error, unless even a lone stream misses it."""
        if self._tpot_slo_s is None or self._tpot_s(1) > self._tpot_slo_s:
            return None
        return self._tpot_slo_s / (1.01 + min(self.tpot.error, 0.1))

    def _room_for_answer(self, job: Job) -> float:
        return min(job.prompt.max_tokens or math.inf, _LONG_ANSWER * self._answer_tokens.value)

    def _has_others_free(self, now_s: float) -> bool:
        self._stalled = {group: None for group in self._stalled if group.free_s > now_s}
        return 2 * (len(self._stalled) + 1) <= self.num_groups

    def _load(self, rank: DecodeRank, num_streams: int, num_tokens: float, now_s: float) -> None:
        rank.stream_seconds(now_s)
        rank.num_streams += num_streams
        rank.room_tokens = rank.room_tokens - num_tokens if rank.num_streams else rank.size
        self.by_streams.move(rank, rank.num_streams)
        self.by_room.move(rank, -rank.room_tokens)

    def _learn_local(
        self, job: Job, rank: DecodeRank, features: list[float], taken_s: float
    ) -> None:
        stay, (_, _, num_uncached, _) = job.decode_stay, features
        assert stay
        num_expected = stay.num_hit_chunks * job.chunk_tokens
        predicted_s = self.local.predict(features)
        saved_s = num_expected * self.local.coefficients[2]
        is_missed = saved_s > predicted_s and taken_s > predicted_s + saved_s / 2
        rank.check(stay, num_expected, 0 if is_missed else num_expected)
        rank.group.stalled_s += max(taken_s - predicted_s, 0)
        job.marks = job.marks[0], rank.group.stalled_s
        if not is_missed:
            self.local.add(features, taken_s)
            self.max_local_tokens = max(self.max_local_tokens, 2 * num_uncached)

    def _learn_answer(self, job: Job, rank: DecodeRank, num_tokens: int, now_s: float) -> None:
        self._answer_tokens.add(num_tokens)
        self._share_at_limit.add(num_tokens >= 0.9 * (job.prompt.max_tokens or math.inf))
        duration_s = now_s - job.first_token_s
        if num_tokens < _MIN_TIMED_TOKENS or not job.first_token_s or duration_s <= 0:
            return
        mean_streams = (rank.stream_seconds(now_s) - job.marks[0]) / duration_s
        stalled_s = rank.group.stalled_s - job.marks[1]
        if stalled_s > duration_s / 2:
            return
        has_changed = self.tpot.add((1, mean_streams), (duration_s - stalled_s) / (num_tokens - 1))
        if has_changed and self.tpot.is_trained:
            limit_s, base_s = self._tpot_limit_s() or math.inf, self._tpot_s(0)
            self._max_streams = max((limit_s - base_s) / (self._tpot_s(1) - base_s) - 0.5, 1)
