"""The prefill ranks: when each will be free, and what a prompt would cost on it."""

import bisect
import math
from collections import deque
from dataclasses import dataclass

from kvferry_router.core.costs import PrefillCosts, attended
from kvferry_router.core.fleet import Rank
from kvferry_router.core.holders import Holder, holders_of
from kvferry_router.core.job import Job
from kvferry_router.core.ladder import Ladder
from kvferry_router.core.prefixes import Capacity, Index, Path

# A second of a rank's work is worth this many seconds of one request's wait.
WORK_WEIGHT = 3.0
# A batch is full when its tokens take this many times what sharing a step saves.
_FULL_BATCH = 16
_OVERDUE_SHARE = 0.25
_MAX_FORMING = 8
_MAX_IDLE_COMPARED = 8
_AS_GOOD = 1.1
# A busy event loop fires no timer more precisely than this.
_MIN_LEAD_S = 0.005


@dataclass(eq=False, slots=True)
class Batch:
    """Prompts that reach a rank in time to share its steps."""

    sent_s: float
    start_s: float
    duration_s: float
    work_s: float = 0.0
    # The earliest time by which a member must be done.
    due_s: float = math.inf
    num_jobs: int = 0
    num_left: int = 0
    num_tokens: float = 0.0
    num_attended: float = 0.0
    is_measurable: bool = True


class PrefillRank(Holder):
    __slots__ = ("batches", "done_s", "free_s", "planned_s", "reports_hits", "slowness")

    def __init__(self, rank: Rank, index: Index, shared: Capacity) -> None:
        super().__init__(rank, index, shared)
        self.batches: deque[Batch] = deque()
        self.free_s = self.done_s = 0.0
        # During a pass: the end of what waiting jobs have planned here, or 0.
        self.planned_s = 0.0
        self.slowness = 1.0
        self.reports_hits = False


@dataclass(slots=True)
class Offer:
    """A prompt on one rank, in a batch of its own unless it `joins` one."""

    rank: PrefillRank
    path: Path
    work_s: float
    start_s: float
    finish_s: float
    joins: Batch | None = None
    # Another rank would be free sooner.
    is_preferred: bool = False


class PrefillPool:
    """The ladder holds each rank's free time. A plan raises a rank only once it is the lowest."""

    def __init__(self) -> None:
        self.costs = PrefillCosts()
        self.index = Index()
        self.capacity = Capacity()
        self.ladder: Ladder[PrefillRank] = Ladder()
        self._forming: dict[PrefillRank, Batch] = {}
        self._planned: set[PrefillRank] = set()
        self._set_lead()

    def offer(self, job: Job, due_s: float, now_s: float) -> Offer:
        """The rank that does the job in time, or else soonest, with the least work."""
        path = self.index.match(job.prompt.keys)
        lowest, costs = self._lowest(), self.costs
        ranks = holders_of(path, self.ladder) if path else []
        if lowest not in ranks:
            ranks.append(lowest)
        best, best_score = None, (True, math.inf)
        for rank in ranks:
            work_s = self._work_s(job, rank, path)
            cost_s = costs.batch_s * rank.slowness + work_s
            start_s = max(rank.planned_s or rank.free_s, now_s + costs.latency_s)
            score = start_s + cost_s > due_s, start_s + (1 + WORK_WEIGHT) * cost_s
            if score < best_score:
                best, best_score = Offer(rank, path, work_s, start_s, start_s + cost_s), score
        assert best
        free_s = best.rank.planned_s or best.rank.free_s
        if free_s <= now_s and 2 * best.work_s > job.cost_s - costs.batch_s:
            self._spare_recent_prefixes(job, best, now_s)
        best.is_preferred = free_s > self.ladder.keys[0]
        if self._forming and not self.is_now(best, now_s):
            return self._joined(job, best, due_s, now_s)
        return best

    def renew(self, offer: Offer, now_s: float) -> bool:
        """Moves an old offer to its place in this pass. False if the job might start now."""
        if self._forming or offer.rank not in self.ladder.heights:
            return False
        if not offer.is_preferred:
            offer.rank = self._lowest()
        start_s = offer.rank.planned_s or offer.rank.free_s
        offer.start_s, offer.finish_s = start_s, start_s + offer.finish_s - offer.start_s
        return start_s > now_s + self.lead_s

    def is_now(self, offer: Offer, now_s: float) -> bool:
        return offer.joins is not None or offer.start_s <= now_s + self.lead_s

    def plan(self, offer: Offer) -> None:
        """Sets time aside, until `unplan`. Short prompts will share a batch."""
        rank, costs = offer.rank, self.costs
        saving_s = costs.batch_s - costs.request_s
        will_join = rank in self._planned and offer.work_s < _FULL_BATCH / 4 * saving_s
        self._planned.add(rank)
        rank.planned_s = offer.finish_s - will_join * saving_s

    def unplan(self) -> None:
        for rank in self._planned:
            rank.planned_s = 0.0
            if self.ladder.heights[rank] != rank.free_s:
                self.ladder.move(rank, rank.free_s)
        self._planned.clear()

    def postpone_if_overdue(self, rank: PrefillRank, now_s: float) -> bool:
        """A rank whose reply is late is given as long again, and no new work meanwhile."""
        if not rank.batches:
            return False
        head = rank.batches[0]
        taken_s = now_s - max(head.sent_s, rank.done_s)
        late_s = now_s - head.start_s - head.duration_s
        if late_s <= _OVERDUE_SHARE * head.duration_s + self.lead_s:
            return False
        extra_s = max(taken_s - head.duration_s, 2 * self.lead_s)
        self._reschedule(rank, now_s + extra_s - head.duration_s)
        return True

    def fixed_offer(self, job: Job, rank: PrefillRank, now_s: float) -> Offer:
        path = self.index.match(job.prompt.keys)
        work_s = self._work_s(job, rank, path)
        start_s = max(rank.free_s, now_s + self.costs.latency_s)
        return Offer(rank, path, work_s, start_s, start_s + self.costs.batch_s + work_s)

    def book(self, job: Job, offer: Offer, due_s: float, now_s: float) -> None:
        rank, batch = offer.rank, offer.joins
        if batch is None:
            batch = self._forming[rank] = Batch(now_s, offer.start_s, 0.0)
            rank.batches.append(batch)
            if len(self._forming) > _MAX_FORMING:
                del self._forming[next(iter(self._forming))]
        batch.duration_s = offer.finish_s - batch.start_s
        batch.work_s += offer.work_s
        batch.num_jobs += 1
        batch.num_left += 1
        if offer.finish_s <= due_s < batch.due_s:
            batch.due_s = due_s
        job.prefill, job.batch, job.prefill_stay = rank, batch, rank.receive(job, offer.path)
        rank.free_s, rank.planned_s = offer.finish_s, 0.0
        self.ladder.move(rank, offer.finish_s)

    def finish(self, job: Job, num_cached: float | None, now_s: float) -> bool:
        """Takes P's reply. Returns whether the costs have changed."""
        rank, batch, stay = job.prefill, job.batch, job.prefill_stay
        assert rank and batch and stay
        num_expected = stay.num_hit_chunks * job.chunk_tokens
        rank.reports_hits = rank.reports_hits or num_cached is not None
        if num_cached is None and rank.reports_hits:  # Some builds leave out a count of zero.
            num_cached = 0
        elif num_cached is None:
            num_cached = self._guess_hit(job, rank, batch, num_expected, now_s)
        rank.check(stay, num_expected, num_cached)
        rank.conclude(job, stay)
        batch.num_tokens += max(job.num_tokens - num_cached, 0)
        batch.num_attended += max(attended(job.num_tokens, num_cached), 0)
        return self._leave(job, rank, batch, now_s)

    def abort(self, job: Job, now_s: float) -> None:
        rank, batch = job.prefill, job.batch
        assert rank and batch and job.prefill_stay
        rank.take_back(job.prefill_stay)
        batch.is_measurable = False
        self._leave(job, rank, batch, now_s)

    def _lowest(self) -> PrefillRank:
        ladder = self.ladder
        while (rank := ladder.items[0]).planned_s > ladder.keys[0]:
            ladder.move(rank, rank.planned_s)
        return rank

    def _work_s(self, job: Job, rank: PrefillRank, path: Path) -> float:
        num_cached = rank.held(path)[0] * job.chunk_tokens if path else 0
        return self.costs.work_s(job.num_tokens, num_cached) * rank.slowness

    def _spare_recent_prefixes(self, job: Job, offer: Offer, now_s: float) -> None:
        """Moves a cold prompt to the idle rank whose cache has the stalest entries to lose."""
        ladder = self.ladder
        idle = ladder.items[: min(bisect.bisect(ladder.keys, now_s), _MAX_IDLE_COMPARED)]
        rank = min(offer.rank, *idle, key=lambda rank: rank.newest_evicted(job.num_tokens))
        if rank is not offer.rank and not rank.planned_s:
            work_s = self._work_s(job, rank, offer.path)
            if work_s <= _AS_GOOD * offer.work_s:
                offer.finish_s += work_s - offer.work_s
                offer.rank, offer.work_s = rank, work_s

    def _joined(self, job: Job, alone: Offer, due_s: float, now_s: float) -> Offer:
        """A place in a batch that has not started, if that is as good and makes nobody late."""
        costs, best = self.costs, alone
        saving_s = costs.batch_s - costs.request_s
        latest_s = alone.finish_s + saving_s
        if alone.finish_s <= due_s:
            latest_s = min(latest_s, due_s)
        for rank, batch in list(self._forming.items()):
            has_started = now_s + costs.latency_s / 2 > batch.start_s and now_s > batch.sent_s
            if has_started or batch.work_s >= _FULL_BATCH * saving_s:
                del self._forming[rank]
            elif rank not in self._planned or rank is alone.rank:
                work_s = self._work_s(job, rank, alone.path)
                finish_s = rank.free_s + costs.request_s + work_s
                fits = work_s <= min(alone.work_s + saving_s, _FULL_BATCH * saving_s)
                if fits and finish_s <= min(latest_s, batch.due_s) and rank in self.ladder.heights:
                    best = Offer(rank, alone.path, work_s, batch.start_s, finish_s, batch)
                    latest_s = finish_s
        return best

    def _guess_hit(
        self, job: Job, rank: PrefillRank, batch: Batch, num_expected: float, now_s: float
    ) -> float:
        """For an engine that reports no hits: a reply that took as long as a miss was one."""
        taken_s = now_s - max(batch.sent_s, rank.done_s) - self.costs.latency_s
        saved_s = self.costs.work_s(num_expected, 0)
        is_clear = self.costs.fit.is_trained and saved_s > batch.duration_s / 2
        return 0 if is_clear and taken_s > batch.duration_s + saved_s / 2 else num_expected

    def _leave(self, job: Job, rank: PrefillRank, batch: Batch, now_s: float) -> bool:
        job.batch = None
        batch.num_left -= 1
        if batch.num_left:
            return False
        if self._forming.get(rank) is batch:
            del self._forming[rank]
        if batch is not rank.batches[0]:
            rank.batches.remove(batch)
            rank.batches[0].is_measurable = False
            self._reschedule(rank, rank.batches[0].start_s)
            return False
        rank.batches.popleft()
        has_changed = batch.is_measurable and self._learn(rank, batch, now_s)
        rank.done_s = now_s
        self._reschedule(rank, now_s)
        return has_changed

    def _learn(self, rank: PrefillRank, batch: Batch, now_s: float) -> bool:
        costs, hidden_s = self.costs, rank.done_s - batch.sent_s
        exposed = 1.0 if hidden_s <= 0 else max(1 - hidden_s / (costs.latency_s or hidden_s), 0)
        features = exposed, 1, batch.num_jobs - 1, batch.num_tokens, batch.num_attended
        taken_s = now_s - max(batch.sent_s, rank.done_s)
        if costs.fit.is_trained:
            ratio = taken_s / (costs.fit.predict(features) or math.inf)
            rank.slowness += 0.05 * (min(max(ratio, 0.25), 4) - rank.slowness)
        if has_changed := costs.add(features, taken_s):
            self._set_lead()
        return has_changed

    def _set_lead(self) -> None:
        """How long before a rank is free its next batch is sent, so that it never idles.

        Any earlier, and the newcomer would fill up the last step of the batch before.
        """
        self.lead_s = max(self.costs.latency_s + self.costs.batch_s / 2, _MIN_LEAD_S)

    def _reschedule(self, rank: PrefillRank, start_s: float) -> None:
        for batch in rank.batches:
            batch.start_s = max(start_s, batch.sent_s + self.costs.latency_s)
            start_s = batch.start_s + batch.duration_s
        rank.free_s, rank.planned_s = start_s, 0.0
        self.ladder.move(rank, start_s)
