"""What the commands can ask of a deployment, on any target."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from kvferry_deploy.cluster import Kubernetes
from kvferry_deploy.plan import API_KEY, Plan
from kvferry_deploy.status import DeployError, Status
from kvferry_deploy.store import Origin, Run, Store, state_root


class Deployment(ABC):
    poll_s = 0.25  # How often the target may be asked for the status.

    def __init__(self, plan: Plan, store: Store) -> None:
        self.plan, self.store, self.name = plan, store, plan.name

    @abstractmethod
    def start(self, origin: Origin) -> None:
        """Launch, and return without waiting for it to be ready."""

    @abstractmethod
    def is_running(self) -> bool: ...

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def logs(self, names: list[str], num_lines: int, follow: bool) -> Iterator[tuple[str, str]]:
        """Lines of these processes' logs, each with its process's name."""

    @abstractmethod
    def stop(self) -> bool:
        """End everything that the deployment started. Returns whether anything was running."""

    @abstractmethod
    def _move_to(self, plan: Plan) -> None: ...

    def detach(self) -> None:  # noqa: B027 (only some targets tie a deployment to its caller)
        """Let the deployment outlive this process."""

    def reach(self, url: str) -> AbstractContextManager[str]:
        """The router's `url`, in a form that this machine can call."""
        return nullcontext(url)

    def update(self, plan: Plan, origin: Origin) -> None:
        """Begin to move to another plan. A replica is drained before it is stopped."""
        if _fixed_part(plan) != _fixed_part(self.plan):
            raise DeployError(
                f"the site or the router's address has changed, which {self.name} cannot take on "
                f"while it runs. Nothing was changed. Run `kvferry down {self.name}` first."
            )
        self.store.create()
        self._move_to(plan)
        self.plan = plan
        self.store.write(plan)
        self.store.write(origin)

    def _record_start(self, origin: Origin, run: Run) -> None:
        if self.is_running():
            raise already_running(self.name)
        self.store.create()
        for record in (self.plan, origin, run):
            self.store.write(record)

    def _api_key_file(self) -> str | None:
        return str(path) if (path := self.store.secret(API_KEY)).exists() else None


def already_running(name: str) -> DeployError:
    return DeployError(
        f"a deployment named {name} is already running. Stop it with "
        f"`kvferry down {name}`, or give this one another `name`."
    )


def _fixed_part(plan: Plan) -> object:
    kubernetes = Kubernetes(plan.cluster.kubernetes.namespace, plan.cluster.kubernetes.context)
    return plan.gateway, replace(plan.cluster, hosts=(), docker_hosts={}, kubernetes=kubernetes)


def of_plan(plan: Plan, root: Path | None = None) -> Deployment:
    target = plan.cluster.target
    module = importlib.import_module(f"kvferry_deploy.{target}.deployment")
    kind: type[Deployment] = getattr(module, f"{target.title()}Deployment")
    return kind(plan, Store((root or state_root()) / plan.name))


def named(name: str) -> Deployment | None:
    """The deployment that was last started under this name from this account."""
    plan = Store(state_root() / name).read(Plan)
    return of_plan(plan) if plan else None


def started_from(source: Path) -> Deployment | None:
    """The running deployment of a topology file, whatever has become of the file since."""
    for folder in sorted(state_root().glob("*/")):
        try:
            origin = Store(folder).read(Origin)
        except DeployError:
            continue
        found = named(folder.name) if origin and origin.source == str(source) else None
        if found and found.is_running():
            return found
    return None
