"""The scheduler's shell: it has the clock, and wakes each request when its route is chosen."""

import asyncio
from time import monotonic

from kvferry_router.call import new_id
from kvferry_router.core.deadlines import Policy
from kvferry_router.core.fleet import Fleet, Rank
from kvferry_router.core.job import Job
from kvferry_router.core.mirror import Mirror
from kvferry_router.core.placement import Need, Route, choose
from kvferry_router.core.scheduler import NO_ROUTE, Scheduler
from kvferry_router.errors import GatewayError
from kvferry_router.settings import RouterOptions


class Dispatcher:
    def __init__(self, options: RouterOptions, fleet: Fleet) -> None:
        policy = Policy(
            *options.ttft_target,
            tpot_s=options.tpot_slo,
            prefills_locally=options.local_prefill == "auto",
            max_wait_s=options.queue_timeout,
        )
        self.scheduler = Scheduler(fleet, policy)
        # For the ranks that publish KV events.
        self.mirrors: dict[Rank, Mirror] = {}
        self._fleet, self._max_queue = fleet, options.max_queue
        self._wakers: dict[Job, asyncio.Future[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        # Without a handoff, and with one.
        self._has_route = False, False
        fleet.listeners.append(self._follow_fleet)

    @property
    def num_waiting(self) -> int:
        return len(self.scheduler.waiting)

    def has_route(self, need: Need) -> bool:
        if need.is_particular:
            return choose(self._fleet, need) is not None
        return self._has_route[need.wants_handoff]

    async def route(self, need: Need, is_retry: bool) -> Route | None:
        """None if the engines that it waited for have gone. A retry does not wait at all."""
        scheduler, now_s = self.scheduler, monotonic()
        job = Job(need.prompt, now_s, need.wants_handoff)
        if not (is_retry or need.is_particular):
            scheduler.submit(job)
            self._dispatch(now_s)
            if len(scheduler.waiting) > self._max_queue:
                self._wake(scheduler.make_way(now_s))
            if not job.is_decided:
                await self._wait(job)
        elif choice := choose(self._fleet, need):
            scheduler.assign(job, *choice, now_s)
        else:
            job.refusal = NO_ROUTE
        if job.refusal == NO_ROUTE:
            self._find_routes()
            return None
        if job.refusal:
            raise GatewayError.overloaded(job.refusal)
        assert job.decode
        route = Route(self._fleet, job.prefill.rank if job.prefill else None, job.decode.rank, job)
        if self.mirrors:
            self._expect_events(route, job, need.session_id)
        return route

    def note_prefilled(self, job: Job, num_tokens: int | None, num_cached: int | None) -> None:
        now_s = monotonic()
        self.scheduler.note_prefilled(job, num_tokens, num_cached, now_s)
        self._dispatch(now_s)

    def release(self, job: Job) -> None:
        now_s = monotonic()
        self.scheduler.release(job, now_s)
        self._dispatch(now_s)

    def turn_away(self, job: Job) -> None:
        self.scheduler.withdraw(job)
        job.refusal = NO_ROUTE
        self._wake(job)

    async def _wait(self, job: Job) -> None:
        waker = self._wakers[job] = asyncio.get_running_loop().create_future()
        try:
            await waker
        except asyncio.CancelledError:
            if job.decode:
                self.release(job)
            elif not job.refusal:
                self.scheduler.withdraw(job)
            raise
        finally:
            del self._wakers[job]

    def _wake(self, job: Job) -> None:
        waker = self._wakers.get(job)
        if waker and not waker.done():
            waker.set_result(None)

    def _dispatch(self, now_s: float) -> None:
        scheduler = self.scheduler
        if not scheduler.waiting:
            return
        for job in scheduler.dispatch(now_s):
            self._wake(job)
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if scheduler.waiting:
            self._timer = asyncio.get_running_loop().call_later(
                scheduler.wake_s(now_s) - now_s, lambda: self._dispatch(monotonic())
            )

    def _find_routes(self) -> None:
        alone, paired = (choose(self._fleet, Need(wants)) is not None for wants in (False, True))
        self._has_route = alone, paired

    def _follow_fleet(self) -> None:
        self.scheduler.refresh()
        self._find_routes()
        for job in [j for j in self.scheduler.waiting if not self._has_route[j.may_hand_off]]:
            self.turn_away(job)
        self._dispatch(monotonic())

    def _expect_events(self, route: Route, job: Job, session_id: str | None) -> None:
        if session_id is None:
            session_id = new_id()
            route.header_lines = b"x-session-id: %b\r\n" % session_id.encode()
        for rank, stay in ((route.prefill, job.prefill_stay), (route.decode, job.decode_stay)):
            if rank and stay and (mirror := self.mirrors.get(rank)) is not None:
                mirror.expect(session_id, stay)
