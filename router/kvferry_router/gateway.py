"""The router without its listeners. HTTP, gRPC and the control API all stand on this."""

import asyncio
from time import monotonic
from urllib.parse import urlsplit

from kvferry_router.admission import Admission
from kvferry_router.attempt import Services
from kvferry_router.call import Call, Sink
from kvferry_router.canaries import Canaries
from kvferry_router.core.fleet import Fleet
from kvferry_router.core.placement import Need, choose
from kvferry_router.journey import Journey
from kvferry_router.kv_events import Subscriptions
from kvferry_router.lookups import Lookups
from kvferry_router.metrics import Metrics
from kvferry_router.monitor import Monitor
from kvferry_router.record import EngineRecord, Role
from kvferry_router.settings import Settings
from kvferry_router.tasks import Tasks
from kvferry_router.upstream import Upstream

_DRAIN_POLL_S = 0.02


def name_for(role: Role, url: str) -> str:
    """The name of an engine that was not given one."""
    return f"{role}-{urlsplit(url).netloc.replace('[', '').replace(']', '')}"


class Gateway:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.fleet = Fleet(settings.connector)
        self.metrics = Metrics(self.fleet)
        self.admission = admission = Admission(settings, self.fleet)
        self._services = Services(settings, self.fleet, Upstream(settings), self.metrics, Tasks())
        self.lookups = Lookups(self._services)
        self._monitor = Monitor(self._services)
        self.subscriptions = Subscriptions(self._services, admission.dispatcher)
        self._canaries = canaries = Canaries(self._services, admission.dispatcher.scheduler)
        self.metrics.gauges = {
            "active_requests": ("Requests that hold a route.", lambda: admission.num_active),
            "queued_requests": ("Requests that wait for one.", lambda: admission.num_queued),
            "buffered_bytes": ("Request bodies in memory.", lambda: admission.num_buffered_bytes),
            "ready": ("1 if /ready answers 200.", lambda: self.why_not_ready() is None),
        }
        if settings.canary_interval != 0:
            self.metrics.gauges["canary_age_seconds"] = (
                "Longest that a rank has gone without a canary.",
                lambda: canaries.coverage.age_s(monotonic()),
            )
        pools: dict[Role, list[str]] = {
            "prefill": settings.prefill,
            "decode": settings.decode,
            "aggregated": settings.aggregated,
        }
        for role, urls in pools.items():
            for url in urls:
                self.fleet.register(name_for(role, url), EngineRecord(role=role, url=url))

    def start(self) -> None:
        self._monitor.start()
        self.subscriptions.start()
        self._canaries.start()

    def journey(self, call: Call, sink: Sink) -> Journey:
        return Journey(self._services, self.admission, self.lookups, call, sink)

    def why_not_ready(self) -> str | None:
        if self.admission.is_closed:
            return "the router is shutting down"
        return None if choose(self.fleet, Need()) else self.fleet.why_unusable()

    async def stop(self) -> None:
        """Lets requests finish for a while, and then ends those that are left with an error."""
        admission = self.admission
        admission.is_closed = True
        began_s = monotonic()
        await self._canaries.stop()
        while admission.num_active or admission.num_queued:
            if monotonic() - began_s >= self.settings.shutdown_timeout:
                break
            await asyncio.sleep(_DRAIN_POLL_S)
        admission.turn_away_waiters()
        await self.subscriptions.stop()
        await self._monitor.stop()
        await self._services.upstream.close()
        await self._services.chores.cancel()
