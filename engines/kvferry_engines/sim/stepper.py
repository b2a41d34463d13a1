"""Runs the steps of ranks that step together, on the event loop's clock."""

import asyncio
import math

from kvferry_engines.sim.faults import Faults
from kvferry_engines.sim.scheduler import Scheduler
from kvferry_engines.sim.timing import Timing

_STALL_POLL_S = 0.02
# A step that ends later than this is not made up for.
_MAX_CATCH_UP_S = 0.05


class Stepper:
    """Equal steps that no client hears of pass as one stride, which a newcomer cuts short.

    A step starts when the one before should have ended, so a late timer does not slow the engine.
    """

    def __init__(self, timing: Timing, faults: Faults) -> None:
        self.schedulers: list[Scheduler] = []
        self.num_steps = 0
        # Seconds that the machine was too slow to simulate.
        self.lost_s = 0.0
        self._timing, self._faults = timing, faults
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle | None = None
        self._start_s = self._step_s = self._woken_s = 0.0
        self._stride = 0

    def wake(self) -> float:
        """To be called at any change in a scheduler's sequences. Returns the time."""
        now_s = self._woken_s = self._loop.time()
        if self._timer is None:
            self._timer = self._loop.call_soon(self._plan, now_s)
        elif self._stride > 1 and self._step_s:
            num_begun = max(math.ceil((now_s - self._start_s) / self._step_s), 1)
            if num_begun < self._stride:
                self._timer.cancel()
                self._run(num_begun)
        return now_s

    def _plan(self, start_s: float) -> None:
        self._timer, self._stride = None, 0
        if self._faults.stalled:
            self._timer = self._loop.call_later(_STALL_POLL_S, self._resume)
            return
        batches = [scheduler.plan(start_s) for scheduler in self.schedulers]
        strides = [steps for s in self.schedulers if (steps := s.steps_until_news())]
        is_behind = self._woken_s > start_s
        if strides:
            self._start_s, self._step_s = start_s, self._timing.step_s(batches)
            self._run(1 if is_behind else min(strides))
        elif is_behind:
            self._plan(self._woken_s)

    def _resume(self) -> None:
        self._plan(self._loop.time())

    def _run(self, num_steps: int) -> None:
        self._stride = num_steps
        self._timer = self._loop.call_at(self._start_s + num_steps * self._step_s, self._finish)

    def _finish(self) -> None:
        if self._faults.stalled:
            self._timer = self._loop.call_later(_STALL_POLL_S, self._finish)
            return
        due_s, now_s = self._start_s + self._stride * self._step_s, self._loop.time()
        self.num_steps += self._stride
        for scheduler in self.schedulers:
            scheduler.commit(self._stride)
        start_s = max(due_s, now_s - _MAX_CATCH_UP_S) if self._step_s else now_s
        self.lost_s += start_s - due_s
        self._stride = 0
        # The sequences that have ended give their blocks back first.
        self._timer = self._loop.call_soon(self._plan, start_s)
