"""What a target reports about a deployment."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

SUPERVISOR = "supervisor"  # The name of its log.


class DeployError(Exception):
    """A target cannot do what was asked. The message gives the cause and the fix."""


class State(StrEnum):
    STARTING = "starting"
    READY = "ready"
    DEGRADED = "degraded"  # It was ready, and some part no longer is.
    UPDATING = "updating"  # It is moving to a new plan.
    FAILED = "failed"
    DOWN = "down"


@dataclass(frozen=True)
class ProcessStatus:
    name: str
    role: str
    state: State
    detail: str = ""
    pid: int | None = None
    log: str | None = None  # On targets that keep logs in files.
    host: str | None = None
    restarts: int = 0


@dataclass(frozen=True)
class Status:
    name: str
    state: State
    url: str | None = None
    api_key_file: str | None = None
    processes: tuple[ProcessStatus, ...] = ()
    is_queued: bool = False  # The scheduler has not given it any nodes yet.
    avoided_pairs: tuple[dict[str, str], ...] = ()  # As the router lists them.

    @property
    def failed(self) -> list[ProcessStatus]:
        return [process for process in self.processes if process.state is State.FAILED]


def overall(processes: Iterable[ProcessStatus], was_ready: bool) -> State:
    """The state of a running deployment."""
    states = {process.state for process in processes}
    if states == {State.READY}:
        return State.READY
    if was_ready:
        return State.DEGRADED
    return State.FAILED if State.FAILED in states else State.STARTING
