"""When a request is due, its place in line, and what becomes of one that cannot be in time."""

import math
from dataclasses import dataclass

from kvferry_router.core.costs import Mean
from kvferry_router.core.decode_pool import DecodePool
from kvferry_router.core.job import Job
from kvferry_router.core.overload import Overload
from kvferry_router.core.prefill_pool import PrefillPool

# Orders the queue when no TTFT target is set.
_DEFAULT_TIMES = 3.0
# A request is aimed at this share of its target, as predictions err.
_AIM = 0.95
# A late request's second deadline lies this many mean targets after its first.
_PATIENCE = 3.0
# The cost from which requests are refused at once doubles in this many mean targets.
_DOOM_TARGETS = 6.0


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


class Deadlines:
    def __init__(self, policy: Policy, prefills: PrefillPool, decodes: DecodePool) -> None:
        self.overload = Overload()
        self.cost_s = Mean(1)
        # Set whenever a job gets a place in line. The queue clears it when it has sorted.
        self.has_news = False
        self._policy, self._prefills, self._decodes = policy, prefills, decodes
        # Tokens and bytes of a prompt, for text and for lists of ids.
        self._sizes = {False: (Mean(1), Mean(4)), True: (Mean(1), Mean(6))}
        self._target_s = Mean(1)
        self._lowest_priority, self._lowest_seen_s = 0, -math.inf
        # The cost of a job that was in time until others overtook it, and when that showed.
        self._overtaken = math.inf, 0.0

    @property
    def is_shedding(self) -> bool:
        return self.overload.is_on and self._policy.may_refuse

    def admit(self, job: Job, is_alone: bool) -> None:
        self.appraise(job)
        self.cost_s.add(job.cost_s)
        self._target_s.add(job.deadline_s - job.arrived_s)
        patience_s = _PATIENCE * self._target_s.value
        if self.overload.is_on and is_alone:
            self.overload.forget_if_quiet(patience_s, job.arrived_s)
        priority = job.prompt.priority
        if priority >= self._lowest_priority or job.arrived_s > self._lowest_seen_s + patience_s:
            self._lowest_priority, self._lowest_seen_s = priority, job.arrived_s

    def appraise(self, job: Job) -> None:
        tokens, size = self._sizes[job.prompt.is_token_ids]
        job.size(max(job.prompt.num_bytes * tokens.value / size.value, 1))
        costs, policy, num_tokens = self._prefills.costs, self._policy, job.num_tokens
        if self._prefills.ladder.items:
            job.cost_s = costs.batch_s + costs.work_s(num_tokens, 0)
            lone_s = costs.latency_s + job.cost_s + self._decodes.handoff_s.value
        else:
            lone_s = job.cost_s = self._decodes.local.predict((1, 1, num_tokens, num_tokens**2 / 2))
        target_s = policy.ttft_s or (policy.ttft_times or _DEFAULT_TIMES) * lone_s
        job.deadline_s = job.arrived_s + _AIM * target_s
        job.order = job.prompt.priority, job.deadline_s + (job.cost_s if not policy.ttft_s else 0)
        job.is_late, job.rests_until_s, self.has_news = False, 0.0, True

    def count(self, job: Job, num_tokens: int) -> None:
        """An engine has counted the prompt's tokens."""
        job.size(num_tokens)
        job.is_counted = True
        if job.prompt.num_bytes:
            tokens, size = self._sizes[job.prompt.is_token_ids]
            tokens.add(num_tokens)
            size.add(job.prompt.num_bytes)

    def prefill_due_s(self, job: Job) -> float:
        return job.deadline_s - self._decodes.handoff_s.value

    def miss(
        self, job: Job, cost_s: float, is_now: bool, now_s: float, is_sure: bool = True
    ) -> bool:
        """The job cannot be served in time. Returns whether it is refused for that."""
        is_hopeless = job.arrived_s + cost_s > job.deadline_s
        is_trained = self._prefills.costs.fit.is_trained or self._decodes.local.is_trained
        if self._may_shed(job) and not (is_hopeless and is_now):
            if job.offer and cost_s and not job.is_late and cost_s < self._doomed_cost_s(now_s):
                self._overtaken = cost_s, now_s
            self._refuse(job, now_s)
            return True
        if is_hopeless or not is_trained:
            job.is_judged = True
        if is_sure and not job.is_late and now_s + cost_s > self.prefill_due_s(job):
            self.judge(job, True, now_s)
            job.is_late = self.has_news = True
            patience_s = min(_PATIENCE * self._target_s.value, self._policy.max_wait_s)
            job.order = job.prompt.priority, job.deadline_s + patience_s
        return False

    def refuse_if_doomed(self, job: Job, cost_s: float, now_s: float) -> bool:
        """For a job that must wait for P, where cheaper ones have been overtaken until too late."""
        if self._may_shed(job) and cost_s >= self._doomed_cost_s(now_s):
            self._refuse(job, now_s)
        return job.refusal is not None

    def judge(self, job: Job, is_missed: bool, now_s: float) -> None:
        """Counts each job once towards overload."""
        if not job.is_judged:
            job.is_judged = True
            self.overload.note(is_missed, job.cost_s / self.cost_s.value, now_s)

    def is_aged(self, job: Job, now_s: float) -> bool:
        return job.is_late and now_s >= job.order[1] - job.cost_s

    def has_timed_out(self, job: Job, now_s: float) -> bool:
        since_s = now_s - self._policy.max_wait_s
        if since_s < job.arrived_s:
            return False
        return not self._policy.may_refuse or since_s >= job.order[1]

    def _may_shed(self, job: Job) -> bool:
        return self.is_shedding and job.prompt.priority >= self._lowest_priority

    def _doomed_cost_s(self, now_s: float) -> float:
        """It rises with time, so that a lighter load is noticed."""
        cost_s, at_s = self._overtaken
        return cost_s * (1 + (now_s - at_s) / (_DOOM_TARGETS * self._target_s.value))

    def _refuse(self, job: Job, now_s: float) -> None:
        self.judge(job, True, now_s)
        job.refusal = "cannot serve this request within its targets"
