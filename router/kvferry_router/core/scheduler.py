"""Decides when and where each request runs. docs/placement.md describes the policy.

It has no clock and no sockets. The caller reports each event with its time, calls `dispatch`
after it, and calls `dispatch` again at `wake_s` if nothing else has happened by then.
"""

import math
from dataclasses import dataclass
from operator import attrgetter

from kvferry_router.core.costs import Mean
from kvferry_router.core.decode_pool import DecodePool, DecodeRank, Group, LocalOffer
from kvferry_router.core.fleet import Engine, Fleet, Rank
from kvferry_router.core.holders import Holder
from kvferry_router.core.job import Job
from kvferry_router.core.ladder import Ladder
from kvferry_router.core.overload import Overload
from kvferry_router.core.placement import Need, choose
from kvferry_router.core.prefill_pool import WORK_WEIGHT, Offer, PrefillPool, PrefillRank
from kvferry_router.core.prefixes import Path

# Orders the queue when no TTFT target is set.
_DEFAULT_TIMES = 3.0
# A request is aimed at this share of its target, as predictions err.
_AIM = 0.95
# A late request's second deadline lies this many mean targets after its first.
_PATIENCE = 3.0
_MIN_PASS_JOBS = 48
_MIN_WAKE_S = 0.002
# The next pass waits this long for each job that a pass left waiting, so that a queue does not
# multiply the cost of every event.
_REST_S = 0.0005
# An offer is trusted for this share of the wait that it foresees.
_TRUST = 0.25
NO_ROUTE = "has no route"
_by_order = attrgetter("order")


@dataclass(frozen=True)
class Policy:
    """Only a TTFT target lets requests be refused. `max_wait_s` then counts from the deadline."""

    ttft_s: float | None = None
    ttft_times: float | None = None
    tpot_s: float | None = None
    prefills_locally: bool = True
    max_wait_s: float = 30.0

    @property
    def may_refuse(self) -> bool:
        return self.ttft_s is not None or self.ttft_times is not None


class Scheduler:
    def __init__(self, fleet: Fleet, policy: Policy) -> None:
        self.prefills, self.decodes = PrefillPool(), DecodePool(policy.tpot_s)
        self.overload = Overload()
        self.waiting: list[Job] = []
        self.holders: dict[Rank, Holder] = {}
        self._fleet, self._policy = fleet, policy
        self._groups: dict[Engine, Group] = {}
        # Tokens and bytes of a prompt, for text and for lists of ids.
        self._sizes = {False: (Mean(1), Mean(4)), True: (Mean(1), Mean(6))}
        self._cost_s, self._target_s = Mean(1), Mean(1)
        self._lowest_priority, self._lowest_seen_s = 0, -math.inf
        self._blocked: set[DecodeRank] = set()
        self._has_news = False
        self._rests_until_s, self._has_skipped = -math.inf, False
        self.refresh()

    def refresh(self) -> None:
        """Follows the fleet. A rank that restarts or leaves takes its prefixes with it."""
        for rank, holder in list(self.holders.items()):
            engine = rank.engine
            if engine.is_removed or not engine.is_live:
                holder.retire()
                del self.holders[rank]
                self._groups.pop(engine, None)
        self.prefills.ladder = Ladder()
        self.decodes.by_streams, self.decodes.by_room = Ladder(), Ladder()
        for rank in (*self._fleet.prefill_ranks, *self._fleet.decode_ranks):
            holder = self.holder(rank)
            if isinstance(holder, PrefillRank):
                self.prefills.ladder.add(holder, holder.free_s)
            elif isinstance(holder, DecodeRank):
                self.decodes.by_streams.add(holder, holder.num_streams)
                self.decodes.by_room.add(holder, -holder.room_tokens)
        self.decodes.num_groups = len({rank.engine for rank in self._fleet.decode_ranks})
        self.overload.window = 96 + 2 * len(self.holders)

    def holder(self, rank: Rank) -> Holder:
        if rank not in self.holders:
            prefills, decodes = self.prefills, self.decodes
            if rank.engine.record.role == "prefill":
                self.holders[rank] = PrefillRank(rank, prefills.index, prefills.capacity)
            else:
                group = self._groups.setdefault(rank.engine, Group())
                self.holders[rank] = DecodeRank(rank, decodes.index, decodes.capacity, group)
        return self.holders[rank]

    def forget(self, engine: Engine) -> None:
        """What the engine holds in its prefix cache can no longer be used."""
        for rank in engine.ranks:
            if holder := self.holders.get(rank):
                holder.clear()

    def submit(self, job: Job) -> None:
        self._appraise(job)
        self._cost_s.add(job.cost_s)
        self._target_s.add(job.deadline_s - job.arrived_s)
        patience_s = _PATIENCE * self._target_s.value
        if self.overload.is_on and not self.waiting:
            self.overload.forget_if_quiet(patience_s, job.arrived_s)
        priority = job.prompt.priority
        if priority >= self._lowest_priority or job.arrived_s > self._lowest_seen_s + patience_s:
            self._lowest_priority, self._lowest_seen_s = priority, job.arrived_s
        self.waiting.append(job)
        self._has_news = True

    def withdraw(self, job: Job) -> None:
        self.waiting.remove(job)

    def assign(self, job: Job, prefill: Rank | None, decode: Rank, now_s: float) -> None:
        """Accounts for a route that the caller has chosen."""
        self._appraise(job)
        target, path = self.holder(decode), self.decodes.index.match(job.prompt.keys)
        assert isinstance(target, DecodeRank)
        if prefill is None:
            offer = self.decodes.local_offer(job, target, path, now_s)
            self.decodes.book_local(job, offer, path, now_s)
            return
        source = self.holder(prefill)
        assert isinstance(source, PrefillRank)
        self._book(job, self.prefills.fixed_offer(job, source, now_s), target, path, now_s)

    def dispatch(self, now_s: float) -> list[Job]:
        """The waiting jobs that are now placed or refused."""
        waiting = self.waiting
        self._has_skipped = now_s < self._rests_until_s
        if self._has_skipped or not (waiting and self.decodes.by_streams.items):
            return []
        if self._has_news and len(waiting) > 1:
            waiting.sort(key=_by_order)
        self._has_news = False
        num_seen = _MIN_PASS_JOBS + len(self.holders) // 4
        decided = [job for job in waiting[:num_seen] if self._decide(job, now_s)]
        decided += [job for job in waiting[num_seen:] if self._time_out(job, now_s)]
        self.prefills.unplan()
        self._blocked.clear()
        for job in decided:
            waiting.remove(job)
        self._rests_until_s = now_s + min(_REST_S * len(waiting), self.prefills.lead_s / 2)
        return decided

    def wake_s(self, now_s: float) -> float:
        if self._has_skipped:
            return self._rests_until_s
        lead_s = self.prefills.lead_s
        free_s = self.prefills.ladder.next_above(now_s + lead_s) or math.inf
        poll_s = min(self._cost_s.value, self._policy.max_wait_s) / 4
        return max(min(free_s - lead_s, now_s + poll_s), now_s + _MIN_WAKE_S, self._rests_until_s)

    def make_way(self, now_s: float) -> Job:
        """For a full queue: refuses the last in line, or without a target places the first."""
        self.waiting.sort(key=_by_order)
        if self._policy.may_refuse:
            job = self.waiting.pop()
            job.refusal = "has too many requests waiting (max_queue)"
        else:
            job = self.waiting.pop(0)
            self._force(job, now_s)
        return job

    def note_prefilled(
        self, job: Job, num_tokens: int | None, num_cached: int | None, now_s: float
    ) -> None:
        if num_tokens:
            self.decodes.recount(job, num_tokens - job.num_tokens, now_s)
            self._count(job, num_tokens)
        job.decode_began_s = now_s
        if self.prefills.finish(job, num_cached, now_s):
            self.decodes.follow(self.prefills.costs)
            if self.decodes.capacity.is_guess:
                self.decodes.capacity.num_tokens = self.prefills.capacity.num_tokens
            if self.prefills.costs.fit.num_samples < 32:
                self._reappraise()

    def note_first_token(self, job: Job, now_s: float) -> None:
        self.decodes.note_first_token(job, now_s)

    def note_answer(self, job: Job, num_tokens: int | None, num_output_tokens: int | None) -> None:
        job.is_done, job.num_output_tokens = True, num_output_tokens
        if num_tokens and job.may_hand_off and not job.is_counted:
            self._count(job, num_tokens)

    def release(self, job: Job, now_s: float) -> None:
        if job.batch:
            self.prefills.abort(job, now_s)
        self.decodes.release(job, now_s)

    def _count(self, job: Job, num_tokens: int) -> None:
        job.num_tokens, job.is_counted = num_tokens, True
        if job.prompt.num_bytes:
            tokens, size = self._sizes[job.prompt.is_token_ids]
            tokens.add(num_tokens)
            size.add(job.prompt.num_bytes)

    def _appraise(self, job: Job) -> None:
        tokens, size = self._sizes[job.prompt.is_token_ids]
        num_tokens = job.num_tokens = max(job.prompt.num_bytes * tokens.value / size.value, 1)
        costs, policy = self.prefills.costs, self._policy
        if self.prefills.ladder.items:
            job.cost_s = costs.batch_s + costs.work_s(num_tokens, 0)
            lone_s = costs.latency_s + job.cost_s + self.decodes.handoff_s.value
        else:
            lone_s = job.cost_s = self.decodes.local.predict((1, 1, num_tokens, num_tokens**2 / 2))
        target_s = policy.ttft_s or (policy.ttft_times or _DEFAULT_TIMES) * lone_s
        job.deadline_s = job.arrived_s + _AIM * target_s
        job.order = job.prompt.priority, job.deadline_s + (job.cost_s if not policy.ttft_s else 0)

    def _reappraise(self) -> None:
        """The first replies can change every cost many times over."""
        for job in self.waiting:
            job.is_late, job.rests_until_s = False, 0.0
            self._appraise(job)
        self._has_news = True

    def _decide(self, job: Job, now_s: float) -> bool:
        if self._time_out(job, now_s):
            return True
        prefills, decodes = self.prefills, self.decodes
        if now_s < job.rests_until_s and self._keeps_waiting(job, now_s):
            return False
        job.rests_until_s = 0.0
        path, is_burst = decodes.index.match(job.prompt.keys), not self.overload.is_on
        ranks = [
            rank
            for rank in decodes.candidates(path)
            if rank not in self._blocked and decodes.has_room(job, rank, path, is_burst)
        ]
        if not (job.may_hand_off and prefills.ladder.items):
            return self._decide_whole(job, ranks, path, now_s)
        due_s = job.deadline_s - decodes.handoff_s.value
        offer = prefills.offer(job, due_s, now_s)
        while prefills.is_now(offer, now_s) and prefills.postpone_if_overdue(offer.rank, now_s):
            offer = prefills.offer(job, due_s, now_s)
        is_now, is_in_time = prefills.is_now(offer, now_s), offer.finish_s <= due_s
        if self._policy.prefills_locally:
            verdict = self._consider_local(job, offer, ranks, path, now_s)
            if verdict is not None:
                return verdict
        if not is_in_time and self._miss(job, offer.finish_s - offer.start_s, is_now, now_s):
            return True
        if not ranks:
            return self._wait_for_room(job, now_s)
        if not is_now:
            if is_in_time or self._is_aged(job, now_s):
                prefills.plan(offer)
            if is_in_time or job.is_late:
                job.offer, job.rests_until_s = offer, now_s + _TRUST * (offer.start_s - now_s)
            return False
        self._judge(job, decodes.is_too_slow, now_s)
        self._hand_off(job, offer, ranks, path, now_s)
        return True

    def _keeps_waiting(self, job: Job, now_s: float) -> bool:
        """The short form of `_decide`, for a job whose turn on P is still far off."""
        offer = job.offer
        if not (offer and self.prefills.renew(offer, now_s)):
            return False
        is_in_time = offer.finish_s <= job.deadline_s - self.decodes.handoff_s.value
        if is_in_time or self._is_aged(job, now_s):
            self.prefills.plan(offer)
            return True
        return job.is_late and not (self.overload.is_on and self._policy.may_refuse)

    def _consider_local(
        self, job: Job, remote: Offer, ranks: list[DecodeRank], path: Path, now_s: float
    ) -> bool | None:
        """True if the job is now on D, False if it should wait for D, None if it needs P."""
        decodes, costs = self.decodes, self.prefills.costs
        is_trained, is_busy = costs.fit.is_trained, not self.prefills.is_now(remote, now_s)
        is_short = costs.work_s(job.num_tokens, 0) < decodes.handoff_s.value
        is_later_turn = bool(path) and 2 * path[-1][1] * job.chunk_tokens > job.num_tokens
        may_take_cold = is_trained and (is_short or is_busy) and not decodes.is_crowded
        if not (is_later_turn or may_take_cold):
            return None
        remote_s = remote.finish_s + decodes.handoff_s.value
        offers = [decodes.local_offer(job, rank, path, now_s) for rank in decodes.candidates(path)]
        offers.sort(key=attrgetter("finish_s"))
        should_wait = False
        for offer in offers:
            is_held = 2 * offer.num_uncached < job.num_tokens
            is_too_late = offer.finish_s > job.deadline_s and self.overload.is_on
            if offer.finish_s > remote_s or is_too_late:
                break
            if not (is_held or may_take_cold):
                continue
            if offer.rank in ranks and decodes.is_harmless(offer, now_s):
                job.local_reason = "cached" if is_held else "short" if is_short else "overflow"
                self._judge(job, offer.finish_s > job.deadline_s, now_s)
                decodes.book_local(job, offer, path, now_s)
                return True
            if is_held and offer.num_uncached <= decodes.max_local_tokens:
                saving_s = remote.work_s - offer.cost_s
                has_time = remote_s + saving_s / 4 < job.deadline_s
                should_wait |= has_time and now_s - job.arrived_s < WORK_WEIGHT * saving_s
        return False if should_wait else None

    def _decide_whole(self, job: Job, ranks: list[DecodeRank], path: Path, now_s: float) -> bool:
        """For a job that one engine serves alone. Its prefill delays every stream there."""
        if job.may_hand_off:
            ranks = [rank for rank in ranks if rank.rank.engine.record.role == "aggregated"]
            if not ranks and self._fleet.decode_ranks[0].engine.record.role != "aggregated":
                return self._force(job, now_s)
        if not ranks:
            return self._wait_for_room(job, now_s)

        def burden_s(offer: LocalOffer) -> float:
            stalls_s = offer.stall_s * (WORK_WEIGHT + offer.rank.num_streams)
            return offer.finish_s + stalls_s + decodes.burden_s(job, offer.rank, [], math.inf)

        decodes = self.decodes
        best = min((decodes.local_offer(job, rank, path, now_s) for rank in ranks), key=burden_s)
        is_now = best.rank.group.free_s <= now_s
        if best.finish_s > job.deadline_s and self._miss(job, best.cost_s, is_now, now_s):
            return True
        self._judge(job, decodes.is_too_slow, now_s)
        decodes.book_local(job, best, path, now_s)
        return True

    def _hand_off(
        self, job: Job, offer: Offer, ranks: list[DecodeRank], path: Path, now_s: float
    ) -> None:
        source, can_hand_off = offer.rank.rank.engine, self._fleet.can_hand_off
        best, least_s = None, math.inf
        for rank in ranks:
            burden_s = self.decodes.burden_s(job, rank, path, offer.finish_s)
            engine = rank.rank.engine
            is_whole = engine.record.role == "aggregated"
            if burden_s < least_s and (is_whole or can_hand_off(source, engine)):
                best, least_s = rank, burden_s
        if best is None:
            self._force(job, now_s)
        elif best.rank.engine.record.role == "aggregated":
            self.assign(job, None, best.rank, now_s)
        else:
            self._book(job, offer, best, path, now_s)

    def _book(self, job: Job, offer: Offer, rank: DecodeRank, path: Path, now_s: float) -> None:
        self.prefills.book(job, offer, job.deadline_s - self.decodes.handoff_s.value, now_s)
        self.decodes.book(job, rank, path, offer.finish_s, now_s)

    def _force(self, job: Job, now_s: float) -> bool:
        """Sends the job to the least loaded ranks that work together, to wait there."""
        if choice := choose(self._fleet, Need(job.may_hand_off)):
            self.assign(job, *choice, now_s)
        else:
            job.refusal = NO_ROUTE
        return True

    def _wait_for_room(self, job: Job, now_s: float) -> bool:
        is_late = now_s + job.cost_s > job.deadline_s
        if (is_late or self.overload.is_on) and self._miss(job, 0, False, now_s, is_late):
            return True
        if self._is_aged(job, now_s):  # Or smaller prompts would take all room freed.
            ranks = (rank for rank in self.decodes.by_room.items if rank not in self._blocked)
            if rank := next(ranks, None):
                self._blocked.add(rank)
        return False

    def _miss(
        self, job: Job, cost_s: float, is_now: bool, now_s: float, is_sure: bool = True
    ) -> bool:
        """The job cannot be served in time. Returns whether it is refused for that."""
        is_hopeless = job.arrived_s + cost_s > job.deadline_s
        is_favoured = job.prompt.priority < self._lowest_priority
        is_trained = self.prefills.costs.fit.is_trained or self.decodes.local.is_trained
        is_refused = self.overload.is_on and self._policy.may_refuse and not is_favoured
        if is_refused and not (is_hopeless and is_now):
            self._judge(job, True, now_s)
            job.refusal = "cannot serve this request within its targets"
            return True
        if is_hopeless or not is_trained:
            job.is_judged = True
        if (
            is_sure
            and not job.is_late
            and now_s + cost_s > job.deadline_s - self.decodes.handoff_s.value
        ):
            self._judge(job, True, now_s)
            job.is_late = self._has_news = True
            job.order = job.prompt.priority, job.deadline_s + _PATIENCE * self._target_s.value
        return False

    def _judge(self, job: Job, is_missed: bool, now_s: float) -> None:
        if not job.is_judged:
            job.is_judged = True
            self.overload.note(is_missed, job.cost_s / self._cost_s.value, now_s)

    def _is_aged(self, job: Job, now_s: float) -> bool:
        return job.is_late and now_s >= job.order[1] - job.cost_s

    def _time_out(self, job: Job, now_s: float) -> bool:
        policy = self._policy
        if now_s < job.arrived_s + policy.max_wait_s:
            return False
        if not policy.may_refuse:
            return self._force(job, now_s)
        if now_s < max(job.deadline_s, job.order[1]) + policy.max_wait_s:
            return False
        job.refusal = f"found no room in {now_s - job.arrived_s:.0f} s"
        return True
