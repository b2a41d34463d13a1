"""What a target reports about a deployment."""

from dataclasses import dataclass
from enum import StrEnum


class DeployError(Exception):
    """A target cannot do what was asked. The message gives the cause and the fix."""


class State(StrEnum):
    STARTING = "starting"
    READY = "ready"
    DEGRADED = "degraded"  # It was ready, and some part no longer is.
    FAILED = "failed"
    DOWN = "down"


@dataclass(frozen=True)
class ProcessStatus:
    name: str
    role: str
    state: State
    detail: str
    pid: int | None
    log: str


@dataclass(frozen=True)
class Status:
    name: str
    state: State
    url: str | None = None
    api_key_file: str | None = None
    processes: tuple[ProcessStatus, ...] = ()

    @property
    def failed(self) -> list[ProcessStatus]:
        return [process for process in self.processes if process.state is State.FAILED]
