"""A deployment that a container scheduler keeps alive. We only tell it what should run."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from kvferry_deploy.deployment import Deployment
from kvferry_deploy.programs import Command, lines_of
from kvferry_deploy.status import DeployError, ProcessStatus, State, Status, overall
from kvferry_deploy.store import Origin, Run


@dataclass(frozen=True)
class Survey:
    processes: list[ProcessStatus]  # Each READY, STARTING, or FAILED if it has ended.
    is_current: bool = True  # Exactly what the plan asks for exists.


class DeclaredDeployment(Deployment, ABC):
    poll_s = 2.0

    @abstractmethod
    def _create(self) -> None: ...

    @abstractmethod
    def _survey(self) -> Survey | None:
        """None if nothing of the deployment exists."""

    @abstractmethod
    def _url(self) -> str: ...

    @abstractmethod
    def _log_command(self, name: str, num_lines: int, follow: bool) -> Command: ...

    def start(self, origin: Origin) -> None:
        self._record_start(origin, Run())
        try:
            self._create()
        except BaseException:
            with suppress(DeployError):  # The first error says more.
                self.stop()
            raise

    def is_running(self) -> bool:
        return self._survey() is not None

    def status(self) -> Status:
        survey = self._survey()
        if survey is None:
            return Status(self.name, State.DOWN)
        run = self.store.read(Run)
        was_ready = run is None or run.was_ready  # None: it was started from elsewhere.
        state = overall(survey.processes, was_ready)
        if not survey.is_current and state is not State.FAILED:
            state = State.UPDATING if was_ready else State.STARTING
        if state is State.READY and not was_ready:
            self.store.write(Run(was_ready=True))
        processes = [
            replace(p, state=State.DEGRADED) if was_ready and p.state is State.FAILED else p
            for p in survey.processes
        ]
        return Status(self.name, state, self._url(), self._api_key_file(), tuple(processes))

    def logs(self, names: list[str], num_lines: int, follow: bool) -> Iterator[tuple[str, str]]:
        return lines_of(
            {name: self._log_command(name, num_lines, follow) for name in names}, follow
        )
