"""The bounded queue in front of the engines, and the budget for request bodies."""

import asyncio
from collections import OrderedDict

from kvferry_router.core.fleet import Fleet
from kvferry_router.core.placement import Need, Route, choose
from kvferry_router.errors import GatewayError
from kvferry_router.settings import RouterOptions


class Admission:
    def __init__(self, options: RouterOptions, fleet: Fleet) -> None:
        self.num_active = self.num_buffered_bytes = 0
        self.is_closed = False
        self._options, self._fleet = options, fleet
        self._waiters: OrderedDict[asyncio.Future[Route | GatewayError], Need] = OrderedDict()
        fleet.listeners.append(self._dispatch)

    @property
    def num_queued(self) -> int:
        return len(self._waiters)

    def buffer(self, num_bytes: int) -> None:
        """Counts bytes of request bodies as held; a negative number gives them back."""
        limit = max(self._options.max_buffered, self._options.max_body)
        if self.num_buffered_bytes + num_bytes > limit:
            raise _overloaded(f"holds {limit} bytes of requests (max_buffered)")
        self.num_buffered_bytes += num_bytes

    async def reserve(self, need: Need, is_retry: bool) -> Route:
        """A route, which the caller must give to `release`. A retry does not queue again."""
        if self.is_closed and not is_retry:
            raise _shutting_down()
        has_room = is_retry or (not self._waiters and self.num_active < self._options.max_active)
        if has_room and (outcome := self._place(need)):
            return _unwrap(outcome)
        if len(self._waiters) >= self._options.max_queue:
            raise _overloaded(f"has {len(self._waiters)} requests waiting (max_queue)")
        return _unwrap(await self._wait(need, is_retry))

    def release(self, route: Route) -> None:
        route.release()
        self.num_active -= 1
        if self._waiters:
            self._dispatch()

    def turn_away_waiters(self) -> None:
        while self._waiters:
            waiter, _ = self._waiters.popitem()
            if not waiter.done():
                waiter.set_result(_shutting_down())

    async def _wait(self, need: Need, is_first: bool) -> Route | GatewayError:
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[Route | GatewayError] = loop.create_future()
        self._waiters[waiter] = need
        self._waiters.move_to_end(waiter, last=not is_first)
        timer = loop.call_later(self._options.queue_timeout, self._give_up, waiter)
        try:
            return await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled() and isinstance(route := waiter.result(), Route):
                self.release(route)
            raise
        finally:
            timer.cancel()
            self._waiters.pop(waiter, None)

    def _give_up(self, waiter: asyncio.Future[Route | GatewayError]) -> None:
        if waiter.done():
            return
        if self.num_active < self._options.max_active:
            waiter.set_result(self._no_route())
        else:
            waiter.set_result(_overloaded(f"found no room in {self._options.queue_timeout:g} s"))

    def _dispatch(self) -> None:
        while self._waiters and self.num_active < self._options.max_active:
            waiter, need = next(iter(self._waiters.items()))
            if not waiter.done():
                if (outcome := self._place(need)) is None:
                    return
                waiter.set_result(outcome)
            del self._waiters[waiter]

    def _place(self, need: Need) -> Route | GatewayError | None:
        if choice := choose(self._fleet, need):
            self.num_active += 1
            return Route(self._fleet, *choice)
        return None if self._fleet.is_settling else self._no_route()

    def _no_route(self) -> GatewayError:
        message = f"No engine can serve this request: {self._fleet.why_unusable()}."
        return GatewayError(503, "no_route", message)


def _unwrap(outcome: Route | GatewayError) -> Route:
    if isinstance(outcome, GatewayError):
        raise outcome
    return outcome


def _overloaded(what: str) -> GatewayError:
    return GatewayError(429, "overloaded", f"The router {what}. Try again shortly.")


def _shutting_down() -> GatewayError:
    return GatewayError(503, "shutdown", "The router is shutting down.")
