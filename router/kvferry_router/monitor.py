"""Watches the engines: probes them, proves them with trial requests, and enforces deadlines."""

import asyncio
import logging
from collections.abc import Set
from time import monotonic

from kvferry_router.attempt import Services
from kvferry_router.core.fleet import Engine, Pair
from kvferry_router.core.placement import Party, Route
from kvferry_router.errors import Cause, LegError
from kvferry_router.handoffs import PROTOCOLS
from kvferry_router.probes import Probes, TrialError
from kvferry_router.tasks import Tasks

_log = logging.getLogger(__name__)
_TICK_S = 0.1
_STARTING_PROBE_INTERVAL_S = 0.25
_MAX_SWEEP_INTERVAL_S = 1.0


class Monitor:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._fleet, self._settings = services.fleet, services.settings
        self._probes = Probes(services)
        self._tasks = Tasks()
        self._watched: dict[Engine, str] = {}
        self._on_trial: set[Party] = set()
        self._avoided: Set[tuple[Pair, str]] = set()
        self._quiet_urls: set[str] = set()

    def start(self) -> None:
        self._fleet.listeners.append(self._notice)
        self._notice()
        self._tasks.spawn(self._keep_trying())
        self._tasks.spawn(self._keep_sweeping())

    async def stop(self) -> None:
        self._fleet.listeners.remove(self._notice)
        await self._tasks.cancel()

    def _notice(self) -> None:
        for engine in self._fleet.engines.values():
            if engine not in self._watched:
                self._tasks.spawn(self._watch(engine))
            if self._watched.get(engine) != engine.state:
                self._watched[engine] = engine.state
                _log.info(
                    "%s (%s) is %s: %s",
                    engine.name,
                    engine.record.role,
                    engine.state,
                    engine.reason,
                )
        avoided = {(p, p.state) for p in self._fleet.pairs.values() if p.state != "healthy"}
        for pair, state in avoided - self._avoided:
            _log.warning("The pair %s is %s: %s", pair.name, state, pair.reason)
        self._avoided = avoided

    async def _watch(self, engine: Engine) -> None:
        num_misses, must_step = 0, False
        while not engine.is_removed:
            must_step = (must_step and num_misses > 0) or engine.record.url in self._quiet_urls
            # An engine that is compiling takes no step for minutes, and is not hung.
            must_step = must_step and not self._probes.is_cold(engine)
            try:
                await self._probes.check_health(engine, must_step)
                num_misses = 0
                if not engine.is_live:
                    await self._probes.introduce(engine)
                    engine.come_up(monotonic())
                    self._fleet.refresh()
                    self._start_trials()
            except LegError as error:
                num_misses += error.cause is not Cause.OUT_OF_SOCKETS
                is_gone = (
                    error.cause is Cause.UNREACHABLE or num_misses >= self._settings.probe_failures
                )
                if is_gone or not engine.is_live:
                    self._put_down(engine, str(error))
            await self._until_next_probe(engine)
        del self._watched[engine]
        self._services.upstream.forget_all_but({e.record.url for e in self._fleet.engines.values()})

    async def _until_next_probe(self, engine: Engine) -> None:
        due_s = monotonic() + self._settings.probe_interval
        while True:
            await asyncio.sleep(min(_STARTING_PROBE_INTERVAL_S, due_s - monotonic()))
            if not engine.is_live or engine.is_removed or monotonic() >= due_s:
                return

    def _put_down(self, engine: Engine, reason: str) -> None:
        is_news = engine.is_live or engine.is_settling
        engine.go_down(monotonic(), reason)
        if is_news:
            self._fleet.refresh()

    async def _keep_sweeping(self) -> None:
        settings = self._settings
        shortest_s = min(
            settings.stall_timeout,
            settings.first_token_timeout,
            settings.prefill_timeout,
            settings.probe_timeout,
            settings.reply_timeout,
        )
        while True:
            await asyncio.sleep(min(shortest_s / 4, _MAX_SWEEP_INTERVAL_S))
            long_ago_s = monotonic() - settings.stall_timeout
            dead = {
                e.record.url
                for e in self._fleet.engines.values()
                if e.down_since_s and e.down_since_s < long_ago_s
            }
            self._quiet_urls = self._services.upstream.sweep(dead)

    async def _keep_trying(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            self._start_trials()

    def _start_trials(self) -> None:
        now_s = monotonic()
        parties: list[Party] = [*self._fleet.engines.values(), *self._fleet.pairs.values()]
        for party in parties:
            is_due = party.breaker.is_due(now_s) and party not in self._on_trial
            if is_due and (route := self._trial_route(party)):
                unproven = {other for other in route.parties if other.breaker.is_open}
                subjects = {party} | unproven - self._on_trial
                for subject in subjects & unproven:
                    if isinstance(subject, Engine) and not subject.breaker.num_failed_trials:
                        subject.is_settling = True  # It may have been waiting for this partner.
                self._on_trial |= subjects
                self._tasks.spawn(self._try(party, route, subjects))

    def _trial_route(self, party: Party) -> Route | None:
        if isinstance(party, Pair):
            is_live = party.prefill.engine.is_live and party.decode.engine.is_live
            return Route(self._fleet, party.prefill, party.decode) if is_live else None
        if not party.is_live or party.is_draining:
            return None
        if party.record.role == "aggregated":
            return Route(self._fleet, None, party.ranks[0])
        missing_from = PROTOCOLS[party.connector].missing_from
        partners = [e for e in self._fleet.partners(party) if not missing_from(e.record)]
        if (missing := missing_from(party.record)) or not partners:
            other = "decode" if party.record.role == "prefill" else "prefill"
            party.breaker.reason = (
                missing
                or f"it is waiting for a {other} engine with the {party.connector} connector"
            )
            self._settle(party)
            return None
        ranks = party.ranks[0], partners[party.breaker.num_failed_trials % len(partners)].ranks[0]
        return Route(self._fleet, *(ranks if party.record.role == "prefill" else ranks[::-1]))

    async def _try(self, party: Party, route: Route, subjects: set[Party]) -> None:
        try:
            await self._probes.run_trial(route)
            if cold := [s for s in subjects if isinstance(s, Engine) and self._probes.is_cold(s)]:
                for engine in cold:
                    engine.breaker.reason = "it is warming up"
                await self._probes.warm_up(route, cold)
        except TrialError as error:
            self._convict(party, route, error)
        else:
            for subject in subjects:
                if not isinstance(subject, Engine) or subject.is_live:
                    subject.breaker.pass_trial()
        finally:
            route.release()
            self._on_trial -= subjects
            for subject in subjects:
                if isinstance(subject, Engine) and (
                    subject is party or not subject.breaker.is_open
                ):
                    subject.is_settling = False
            self._fleet.refresh()

    def _convict(self, party: Party, route: Route, error: TrialError) -> None:
        now_s, reason = monotonic(), str(error)
        culprit: Party = route.pair if route.pair and error.is_pairs else error.engine
        if reason != party.breaker.reason:
            _log.warning("A trial request failed: %s", reason)
        if error.is_unreachable:
            error.engine.go_down(now_s, reason)
        else:
            culprit.breaker.fail_trial(now_s, reason)
        if party is not culprit:
            party.breaker.void_trial(now_s, reason)
        if isinstance(culprit, Engine):
            culprit.is_settling = False

    def _settle(self, engine: Engine) -> None:
        if engine.is_settling:
            engine.is_settling = False
            self._fleet.refresh()
