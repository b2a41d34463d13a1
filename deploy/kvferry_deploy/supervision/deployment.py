"""A deployment under our supervisor, seen from outside: through the folder that they share."""

from abc import ABC
from collections.abc import Iterator
from dataclasses import replace

from kvferry_deploy import codec, logs
from kvferry_deploy.deployment import Deployment
from kvferry_deploy.plan import Plan
from kvferry_deploy.status import DeployError, ProcessStatus, State, Status, overall
from kvferry_deploy.store import Run
from kvferry_deploy.supervision.runner import STOP_SLACK_S


class SupervisedDeployment(Deployment, ABC):
    @property
    def patience_s(self) -> float:
        """How long the supervisor may take to stop the router, and then the engines."""
        return 2 * (self.plan.stop_timeout_s + STOP_SLACK_S)

    def status(self) -> Status:
        is_running = self.is_running()  # An exit is recorded before the last process goes.
        run = self.store.read(Run) or Run()
        if not is_running:
            processes = tuple(map(_ended, run.processes))
            has_failed = any(process.state is State.FAILED for process in processes)
            return Status(
                self.name, State.FAILED if has_failed else State.DOWN, processes=processes
            )
        state = overall(run.processes, run.was_ready)
        if not run.was_ready and state is State.READY:
            state = State.STARTING
        elif run.was_ready and run.reached != codec.digest(self.store.path(Plan).read_text()):
            state = State.UPDATING
        return Status(self.name, state, run.url, self._api_key_file(), run.processes)

    def logs(self, names: list[str], num_lines: int, follow: bool) -> Iterator[tuple[str, str]]:
        paths = {name: path for name in names if (path := self.store.log(name)).exists()}
        return logs.follow(paths, num_lines, lambda: follow and self.is_running(), self.poll_s)

    def _move_to(self, plan: Plan) -> None:
        run = self.store.read(Run) or Run()
        if not run.was_ready:
            raise DeployError(f"{self.name} is still starting. Wait until it is ready.")
        if run.hosts and not set(plan.hosts) <= set(run.hosts):
            raise DeployError(
                f"this needs {len(plan.hosts)} nodes, and the job has only its {len(run.hosts)}. "
                "Nothing was changed. For room to grow, start with `spare_nodes` in the site."
            )


def _ended(process: ProcessStatus) -> ProcessStatus:
    if process.state is State.FAILED:
        return replace(process, pid=None)
    return replace(process, state=State.DOWN, detail="", pid=None)
