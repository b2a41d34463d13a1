"""The limits in front of placement: requests under way, requests waiting, and bytes held."""

import asyncio
from collections import OrderedDict

from kvferry_router.core.fleet import Fleet
from kvferry_router.core.placement import Need, Route
from kvferry_router.dispatcher import Dispatcher
from kvferry_router.errors import GatewayError
from kvferry_router.settings import RouterOptions

_Waiter = asyncio.Future[GatewayError | None]


class Admission:
    def __init__(self, options: RouterOptions, fleet: Fleet) -> None:
        self.num_buffered_bytes = 0
        self.is_closed = False
        self.dispatcher = Dispatcher(options, fleet)
        self._options, self._fleet = options, fleet
        self._num_admitted = 0
        self._is_over = False
        self._waiters: OrderedDict[_Waiter, Need] = OrderedDict()
        fleet.listeners.append(self._admit_waiters)

    @property
    def num_active(self) -> int:
        return self._num_admitted - self.dispatcher.num_waiting

    @property
    def num_queued(self) -> int:
        return len(self._waiters) + self.dispatcher.num_waiting

    def buffer(self, num_bytes: int) -> None:
        """Counts bytes of request bodies as held; a negative number gives them back."""
        limit = max(self._options.max_buffered, self._options.max_body)
        if self.num_buffered_bytes + num_bytes > limit:
            raise GatewayError.overloaded(f"holds {limit} bytes of requests (max_buffered)")
        self.num_buffered_bytes += num_bytes

    async def reserve(self, need: Need, is_retry: bool) -> Route:
        """A route, which the caller must give to `release`. A retry does not queue again."""
        if self.is_closed and not is_retry:
            raise _shutting_down()
        while not self._is_over:
            has_room = not self._waiters and self._num_admitted < self._options.max_active
            if (is_retry or has_room) and self.dispatcher.has_route(need):
                self._num_admitted += 1
            elif (is_retry or has_room) and not self._fleet.is_settling:
                raise self._no_route()
            else:
                await self._wait(need, is_retry)
            route = None
            try:
                if route := await self.dispatcher.route(need, is_retry):
                    return route
            finally:
                if route is None:
                    self._leave()
        raise _shutting_down()

    def release(self, route: Route) -> None:
        route.release()
        assert route.job
        self.dispatcher.release(route.job)
        self._leave()

    def turn_away_waiters(self) -> None:
        self._is_over = True
        for job in list(self.dispatcher.scheduler.waiting):
            self.dispatcher.turn_away(job)
        while self._waiters:
            waiter, _ = self._waiters.popitem()
            if not waiter.done():
                waiter.set_result(_shutting_down())

    def _leave(self) -> None:
        self._num_admitted -= 1
        if self._waiters:
            self._admit_waiters()

    async def _wait(self, need: Need, is_first: bool) -> None:
        """Returns once the request is admitted."""
        if self.num_queued >= self._options.max_queue:
            raise GatewayError.overloaded(f"has {self.num_queued} requests waiting (max_queue)")
        loop = asyncio.get_running_loop()
        waiter: _Waiter = loop.create_future()
        self._waiters[waiter] = need
        self._waiters.move_to_end(waiter, last=not is_first)
        timer = loop.call_later(self._options.queue_timeout, self._give_up, waiter)
        try:
            if error := await waiter:
                raise error
        except asyncio.CancelledError:
            if not waiter.cancelled() and waiter.result() is None:
                self._leave()
            raise
        finally:
            timer.cancel()
            self._waiters.pop(waiter, None)

    def _give_up(self, waiter: _Waiter) -> None:
        if waiter.done():
            return
        if self._num_admitted < self._options.max_active:
            waiter.set_result(self._no_route())
        else:
            problem = f"found no room in {self._options.queue_timeout:g} s"
            waiter.set_result(GatewayError.overloaded(problem))

    def _admit_waiters(self) -> None:
        while self._waiters and self._num_admitted < self._options.max_active:
            waiter, need = next(iter(self._waiters.items()))
            if not waiter.done():
                if self.dispatcher.has_route(need):
                    self._num_admitted += 1
                    waiter.set_result(None)
                elif self._fleet.is_settling:
                    return
                else:
                    waiter.set_result(self._no_route())
            del self._waiters[waiter]

    def _no_route(self) -> GatewayError:
        message = f"No engine can serve this request: {self._fleet.why_unusable()}."
        return GatewayError(503, "no_route", message)


def _shutting_down() -> GatewayError:
    return GatewayError(503, "shutdown", "The router is shutting down.")
