"""Decides for one job: these ranks now, a refusal, or a longer wait."""

import math

from kvferry_router.core.deadlines import Deadlines, Policy
from kvferry_router.core.decode_pool import DecodePool, DecodeRank, LocalOffer
from kvferry_router.core.fleet import Fleet
from kvferry_router.core.job import Job
from kvferry_router.core.prefill_pool import WORK_WEIGHT, Offer, PrefillPool, PrefillRank
from kvferry_router.core.prefixes import Path

# An offer is trusted for this share of the wait that it foresees.
_TRUST = 0.25
# After this share of its target, a job that waits for room keeps a rank's for itself.
_CLAIM = 0.5


class NoPairError(Exception):
    """The ranks that suit the job cannot work together."""


class Placer:
    """A pass offers it the waiting jobs in order. Those that wait on keep their turn meanwhile."""

    def __init__(
        self,
        fleet: Fleet,
        policy: Policy,
        prefills: PrefillPool,
        decodes: DecodePool,
        deadlines: Deadlines,
    ) -> None:
        self._fleet, self._policy, self._deadlines = fleet, policy, deadlines
        self._prefills, self._decodes = prefills, decodes
        self._claimed: set[DecodeRank] = set()

    def end_pass(self) -> None:
        self._prefills.unplan()
        self._claimed.clear()

    def assign(self, job: Job, source: PrefillRank | None, rank: DecodeRank, now_s: float) -> None:
        decodes = self._decodes
        path = decodes.index.match(job.prompt.keys)
        if source is None:
            decodes.book_local(job, decodes.local_offers(job, [rank], path, now_s)[0], path, now_s)
        else:
            self._book(job, self._prefills.fixed_offer(job, source, now_s), rank, path, now_s)

    def decide(self, job: Job, now_s: float) -> bool:
        """Whether the job is now placed or refused."""
        prefills, decodes, deadlines = self._prefills, self._decodes, self._deadlines
        if now_s < job.rests_until_s and self._keeps_waiting(job, now_s):
            return False
        job.rests_until_s = 0.0
        path = decodes.index.match(job.prompt.keys)
        candidates = decodes.candidates(path)
        if not (job.may_hand_off and prefills.ladder.items):
            return self._decide_whole(job, self._with_room(job, candidates, now_s), path, now_s)
        due_s = deadlines.prefill_due_s(job)
        offer = prefills.offer(job, due_s, now_s)
        while prefills.is_now(offer, now_s) and prefills.postpone_if_overdue(offer.rank, now_s):
            offer = prefills.offer(job, due_s, now_s)
        is_now, is_in_time = prefills.is_now(offer, now_s), offer.finish_s <= due_s
        if self._policy.prefills_locally:
            verdict = self._consider_local(job, offer, candidates, path, now_s)
            if verdict is not None:
                return verdict
        prefill_s = offer.finish_s - offer.start_s
        if not is_in_time and deadlines.miss(job, prefill_s, is_now, now_s):
            return True
        ranks = self._with_room(job, candidates, now_s)
        ranks = ranks or self._with_room(job, candidates, now_s, now_s + prefill_s)
        if not ranks:
            return self._wait_for_room(job, now_s)
        if not is_now:
            if deadlines.refuse_if_doomed(job, prefill_s, now_s):
                return True
            if is_in_time or deadlines.is_aged(job, now_s):
                prefills.plan(offer)
            if is_in_time or job.is_late:
                job.offer, job.rests_until_s = offer, now_s + _TRUST * (offer.start_s - now_s)
            return False
        deadlines.judge(job, decodes.is_too_slow, now_s)
        self._hand_off(job, offer, ranks, path, now_s)
        return True

    def _with_room(
        self, job: Job, ranks: list[DecodeRank], now_s: float, ready_s: float | None = None
    ) -> list[DecodeRank]:
        has_room, is_burst = self._decodes.has_room, not self._deadlines.overload.is_on
        return [
            rank
            for rank in ranks
            if rank not in self._claimed and has_room(job, rank, is_burst, now_s, ready_s)
        ]

    def _keeps_waiting(self, job: Job, now_s: float) -> bool:
        """The short form of `decide`, for a job whose turn is still far off."""
        offer, deadlines = job.offer, self._deadlines
        if offer is None:
            return True
        if not self._prefills.renew(offer, now_s):
            return False
        if offer.finish_s <= deadlines.prefill_due_s(job) or deadlines.is_aged(job, now_s):
            self._prefills.plan(offer)
            return True
        return job.is_late and not deadlines.is_shedding

    def _consider_local(
        self, job: Job, remote: Offer, ranks: list[DecodeRank], path: Path, now_s: float
    ) -> bool | None:
        """True if the job is now on D, False if it should wait for D, None if it needs P."""
        decodes, costs = self._decodes, self._prefills.costs
        is_busy, is_crowded = not self._prefills.is_now(remote, now_s), decodes.is_crowded(now_s)
        is_short = costs.work_s(job.num_tokens, 0) < decodes.handoff_s.value
        is_later_turn = bool(path) and 2 * path[-1][1] * job.chunk_tokens > job.num_tokens
        may_take_cold = costs.fit.is_trained and (is_short or is_busy) and not is_crowded
        if not (is_later_turn or may_take_cold):
            return None
        remote_s = remote.finish_s + decodes.handoff_s.value
        min_cached = 0 if may_take_cold else job.num_tokens / 2
        offers = decodes.local_offers(job, ranks, path, now_s, min_cached)
        for offer in offers:
            is_held = 2 * offer.num_uncached < job.num_tokens
            is_too_late = offer.finish_s > job.deadline_s and self._deadlines.overload.is_on
            if offer.finish_s > remote_s or is_too_late:
                break
            # A stall holds up a whole rank, and a wait for P only the job's share of one.
            if is_crowded and offer.stall_s > job.num_tokens / offer.rank.size * (remote_s - now_s):
                continue
            # With P idle, the other streams must lose less time than the job and P gain.
            gain_s = remote_s - offer.finish_s + remote.work_s
            if not is_busy and offer.stall_s * len(offer.rank.group.jobs) > gain_s:
                continue
            if decodes.is_harmless(offer, now_s) and self._with_room(job, [offer.rank], now_s):
                job.local_reason = "cached" if is_held else "short" if is_short else "overflow"
                self._deadlines.judge(job, offer.finish_s > job.deadline_s, now_s)
                decodes.book_local(job, offer, path, now_s)
                return True
            if is_held and offer.num_uncached <= decodes.max_local_tokens:
                saving_s = remote.work_s - offer.cost_s
                has_time = remote_s + saving_s / 4 < job.deadline_s
                if has_time and now_s - job.arrived_s < WORK_WEIGHT * saving_s:
                    rest_s = min(offer.finish_s - now_s, saving_s / 4)
                    job.offer, job.rests_until_s = None, job.rests_until_s or now_s + rest_s
        return False if job.rests_until_s else None

    def _decide_whole(self, job: Job, ranks: list[DecodeRank], path: Path, now_s: float) -> bool:
        """For a job that one engine serves alone. Its prefill delays every stream there."""
        if job.may_hand_off:
            ranks = [rank for rank in ranks if rank.rank.engine.record.role == "aggregated"]
            if not ranks and self._fleet.decode_ranks[0].engine.record.role != "aggregated":
                raise NoPairError
        if not ranks:
            return self._wait_for_room(job, now_s)

        def burden_s(offer: LocalOffer) -> float:
            stalls_s = offer.stall_s * (WORK_WEIGHT + offer.rank.num_streams)
            return offer.finish_s + stalls_s + decodes.burden_s(job, offer.rank, [], math.inf)

        decodes, deadlines = self._decodes, self._deadlines
        best = min(decodes.local_offers(job, ranks, path, now_s), key=burden_s)
        is_now = best.rank.group.free_s <= now_s
        if best.finish_s > job.deadline_s and deadlines.miss(job, best.cost_s, is_now, now_s):
            return True
        deadlines.judge(job, decodes.is_too_slow, now_s)
        decodes.book_local(job, best, path, now_s)
        return True

    def _hand_off(
        self, job: Job, offer: Offer, ranks: list[DecodeRank], path: Path, now_s: float
    ) -> None:
        source, can_hand_off = offer.rank.rank.engine, self._fleet.can_hand_off
        best, least_s = None, math.inf
        for rank in ranks:
            burden_s = self._decodes.burden_s(job, rank, path, offer.finish_s)
            engine = rank.rank.engine
            is_whole = engine.record.role == "aggregated"
            if burden_s < least_s and (is_whole or can_hand_off(source, engine)):
                best, least_s = rank, burden_s
        if best is None:
            raise NoPairError
        if best.rank.engine.record.role == "aggregated":
            self.assign(job, None, best, now_s)
        else:
            self._book(job, offer, best, path, now_s)

    def _book(self, job: Job, offer: Offer, rank: DecodeRank, path: Path, now_s: float) -> None:
        self._prefills.book(job, offer, self._deadlines.prefill_due_s(job), now_s)
        self._decodes.book(job, rank, path, offer.finish_s, now_s)

    def _wait_for_room(self, job: Job, now_s: float) -> bool:
        deadlines, is_late = self._deadlines, now_s + job.cost_s > job.deadline_s
        if (is_late or deadlines.overload.is_on) and deadlines.miss(job, 0, False, now_s, is_late):
            return True
        self._decodes.note_full(now_s)
        # Without a claim, smaller prompts would take all the room that is freed.
        if now_s - job.arrived_s >= _CLAIM * (job.deadline_s - job.arrived_s):
            ranks = (rank for rank in self._decodes.by_room.items if rank not in self._claimed)
            if rank := next(ranks, None):
                self._claimed.add(rank)
        return False
