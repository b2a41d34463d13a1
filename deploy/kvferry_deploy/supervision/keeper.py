"""Keeps one replica alive. Its processes start together, and when one ends, all are restarted."""

import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from kvferry_deploy import launcher
from kvferry_deploy.control import Contact
from kvferry_deploy.plan import CONTROL_TOKEN, Group, Plan
from kvferry_deploy.refs import Fact, Facts, resolve
from kvferry_deploy.status import DeployError, ProcessStatus, State
from kvferry_deploy.supervision.runner import Launched, Runner

POLL_S = 0.25
READY_POLL_S = 0.5
FIRST_BACK_OFF_S, MAX_BACK_OFF_S = 1.0, 300.0
STABLE_S = 600.0  # After this long in service, a replica's earlier failures are forgotten.
BRIEF_GRACE_S = 1.0  # For an engine that has no requests to finish, and may ignore SIGTERM.


def back_off_s(num_failures: int) -> float:
    return min(FIRST_BACK_OFF_S * 2.0 ** min(num_failures - 1, 20), MAX_BACK_OFF_S)


@dataclass
class Member:
    name: str
    launched: Launched
    contact: Contact


class Keeper:
    def __init__(
        self, plan: Plan, group: Group, runner: Runner, may_restart: Callable[[], bool]
    ) -> None:
        self.group = group
        self.url: str | None = None  # The gateway's.
        self.facts: dict[str, Facts] = {}  # By process, as it was last started.
        self.statuses = {
            p.name: ProcessStatus(
                p.name, group.role, State.STARTING, log=str(runner.store.log(p.name))
            )
            for p in group.processes
        }
        self._plan, self._runner, self._may_restart = plan, runner, may_restart
        self._token = runner.secrets[CONTROL_TOKEN]
        self._members: list[Member] = []
        self._ready_since_s: float | None = None
        self._num_restarts = 0
        self._drains = False
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._keep, daemon=True)
        self._thread.start()

    @property
    def is_ready(self) -> bool:
        return all(status.state is State.READY for status in self.statuses.values())

    @property
    def is_ending(self) -> bool:
        return self._ending.is_set()

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def end(self, drain: bool) -> None:
        self._drains = drain
        self._ending.set()

    def _keep(self) -> None:
        num_failures = 0
        try:
            while failure := self._live_once():
                served_s = time.monotonic() - (self._ready_since_s or time.monotonic())
                num_failures = 1 if served_s > STABLE_S else num_failures + 1
                if not self._recover(*failure, back_off_s(num_failures)):
                    return
            if self._drains and self._members:
                self._report(State.UPDATING, "draining")
                self._members[0].contact.retire(self._token)
            self._stop(self._plan.stop_timeout_s if self._ready_since_s else BRIEF_GRACE_S)
        finally:
            self._stop(BRIEF_GRACE_S)  # Whatever went wrong, a successor needs the ports.
            self._runner.release(self.group)

    def _live_once(self) -> tuple[str, str] | None:
        """Which process failed and how, or None when the replica is asked to end."""
        self._ready_since_s = None
        try:
            while not self._members and not self.is_ending:
                self._start()
            while not self._ending.wait(READY_POLL_S if self.is_ready else POLL_S):
                for member in self._members:
                    if (code := member.launched.poll()) is not None:
                        return member.name, _describe_exit(code)
                self._check_readiness()
        except (DeployError, OSError) as error:
            return self.group.processes[0].name, f"could not be started: {error}"
        return None

    def _start(self) -> None:
        addresses = self._runner.place(self._plan, self.group)
        if addresses is None:
            self._report(self._waiting_state, "waiting for the scheduler to find room")
            self._ending.wait(POLL_S)
            return
        plan = replace(self._plan, addresses=addresses)
        incarnation = {Fact.INCARNATION: launcher.new_incarnation()}
        for process in self.group.processes:
            launch = plan.launch(self.group, process)
            facts = plan.known_addresses(self.group, process) | incarnation
            launched = self._runner.spawn(plan, self.group, launch, facts)
            self._members.append(Member(process.name, launched, Contact.of(launch, facts)))
            self.url = resolve(plan.gateway.url, facts)
            self.facts[process.name] = facts
            self._update(process.name, pid=launched.pid, host=addresses[process.host])

    @property
    def _waiting_state(self) -> State:
        return State.DEGRADED if self._num_restarts or self._ready_since_s else State.STARTING

    def _check_readiness(self) -> None:
        reasons = {m.name: m.contact.why_not_ready(self._token) for m in self._members}
        first_reason = next(filter(None, reasons.values()), "")
        for member in self._members:
            # A process that serves no HTTP is as ready as its replica.
            reason = reasons[member.name] if member.contact.ready_urls else first_reason
            self._update(
                member.name, state=self._waiting_state if reason else State.READY, detail=reason
            )
        if not first_reason:
            self._ready_since_s = self._ready_since_s or time.monotonic()

    def _recover(self, name: str, cause: str, delay_s: float) -> bool:
        """Returns whether to start again."""
        restarts = self._may_restart()
        outcome = f"; restarting in {delay_s:g} s" if restarts else ""
        print(f"{time.strftime('%F %T')} {name} {cause}{outcome}", flush=True)
        self._num_restarts += restarts
        self._report(State.DEGRADED if restarts else State.DOWN, f"stopped with {name}")
        self._update(
            name, state=State.DEGRADED if restarts else State.FAILED, detail=cause + outcome
        )
        self._stop(BRIEF_GRACE_S)
        if restarts:
            self._ending.wait(delay_s)
        return restarts

    def _stop(self, grace_s: float) -> None:
        with ThreadPoolExecutor(len(self.group.processes)) as pool:
            list(pool.map(lambda member: member.launched.stop(grace_s), self._members))
        self._members = []
        for name in self.statuses:
            self._update(name, pid=None)

    def _report(self, state: State, detail: str) -> None:
        for name in self.statuses:
            self._update(name, state=state, detail=detail, restarts=self._num_restarts)

    def _update(self, name: str, **fields: Any) -> None:
        self.statuses[name] = replace(self.statuses[name], **fields)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"
