"""The queue of requests, and the events that move it. docs/placement.md describes the policy.

It has no clock and no sockets. The caller reports each event with its time, calls `dispatch`
after it, and calls `dispatch` again at `wake_s` if nothing else has happened by then.
"""

import math
from operator import attrgetter
from typing import cast

from kvferry_router.core.deadlines import Deadlines, Policy
from kvferry_router.core.decode_pool import DecodePool, DecodeRank, Group
from kvferry_router.core.fleet import Engine, Fleet, Rank
from kvferry_router.core.holders import Holder
from kvferry_router.core.job import Job
from kvferry_router.core.ladder import Ladder
from kvferry_router.core.placement import Need, choose
from kvferry_router.core.placer import NoPairError, Placer
from kvferry_router.core.prefill_pool import PrefillPool, PrefillRank

_MIN_PASS_JOBS = 48
_MIN_WAKE_S = 0.002
# The next pass waits this long for each job that a pass left waiting, so that a queue does not
# multiply the cost of every event.
_REST_S = 0.0005
# Until so many replies, each can change every cost many times over.
_FIRST_SAMPLES = 32
NO_ROUTE = "has no route"
_by_order = attrgetter("order")


class Scheduler:
    def __init__(self, fleet: Fleet, policy: Policy) -> None:
        self.prefills, self.decodes = PrefillPool(), DecodePool(policy.tpot_s)
        self.waiting: list[Job] = []
        self.holders: dict[Rank, Holder] = {}
        self._fleet, self._policy = fleet, policy
        self._deadlines = Deadlines(policy, self.prefills, self.decodes)
        self._placer = Placer(fleet, policy, self.prefills, self.decodes, self._deadlines)
        self._groups: dict[Engine, Group] = {}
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
        self._deadlines.overload.window = 96 + 2 * len(self.holders)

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
        self._deadlines.admit(job, is_alone=not self.waiting)
        self.waiting.append(job)

    def withdraw(self, job: Job) -> None:
        self.waiting.remove(job)

    def assign(self, job: Job, prefill: Rank | None, decode: Rank, now_s: float) -> None:
        """Accounts for a route that the caller has chosen."""
        self._deadlines.appraise(job)
        source = cast(PrefillRank, self.holder(prefill)) if prefill else None
        self._placer.assign(job, source, cast(DecodeRank, self.holder(decode)), now_s)

    def dispatch(self, now_s: float) -> list[Job]:
        """The waiting jobs that are now placed or refused."""
        waiting = self.waiting
        self._has_skipped = now_s < self._rests_until_s
        if self._has_skipped or not (waiting and self.decodes.by_streams.items):
            return []
        if self._deadlines.has_news and len(waiting) > 1:
            waiting.sort(key=_by_order)
        self._deadlines.has_news = False
        num_seen = _MIN_PASS_JOBS + len(self.holders) // 4
        decided = [job for job in waiting[:num_seen] if self._decide(job, now_s)]
        decided += [job for job in waiting[num_seen:] if self._time_out(job, now_s)]
        self._placer.end_pass()
        for job in decided:
            waiting.remove(job)
        self._rests_until_s = now_s + min(_REST_S * len(waiting), self.prefills.lead_s / 2)
        return decided

    def wake_s(self, now_s: float) -> float:
        if self._has_skipped:
            return self._rests_until_s
        lead_s = self.prefills.lead_s
        free_s = self.prefills.ladder.next_above(now_s + lead_s) or math.inf
        poll_s = min(self._deadlines.cost_s.value, self._policy.max_wait_s) / 4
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
            self._deadlines.count(job, num_tokens)
        job.decode_began_s = now_s
        if self.prefills.finish(job, num_cached, now_s):
            self.decodes.follow(self.prefills.costs)
            if self.decodes.capacity.is_guess:
                self.decodes.capacity.num_tokens = self.prefills.capacity.num_tokens
            if self.prefills.costs.fit.num_samples < _FIRST_SAMPLES:
                for waiting in self.waiting:
                    self._deadlines.appraise(waiting)

    def note_first_token(self, job: Job, now_s: float) -> None:
        self.decodes.note_first_token(job, now_s)

    def note_answer(self, job: Job, num_tokens: int | None, num_output_tokens: int | None) -> None:
        job.is_done, job.num_output_tokens = True, num_output_tokens
        if num_tokens and job.may_hand_off and not job.is_counted:
            self._deadlines.count(job, num_tokens)

    def release(self, job: Job, now_s: float) -> None:
        if job.batch:
            self.prefills.abort(job, now_s)
        self.decodes.release(job, now_s)

    def _decide(self, job: Job, now_s: float) -> bool:
        try:
            return self._time_out(job, now_s) or self._placer.decide(job, now_s)
        except NoPairError:
            self._force(job, now_s)
            return True

    def _force(self, job: Job, now_s: float) -> None:
        """Sends the job to the least loaded ranks that work together, to wait there."""
        if choice := choose(self._fleet, Need(job.may_hand_off)):
            self.assign(job, *choice, now_s)
        else:
            job.refusal = NO_ROUTE

    def _time_out(self, job: Job, now_s: float) -> bool:
        if not self._deadlines.has_timed_out(job, now_s):
            return False
        if self._policy.may_refuse:
            job.refusal = f"found no room in {now_s - job.arrived_s:.0f} s"
        else:
            self._force(job, now_s)
        return True
