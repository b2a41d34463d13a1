"""Brings a deployment up, and makes sure that it goes down again. `up` and `demo` share this."""

import importlib.util
import json
import shlex
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import distribution
from pathlib import Path

import typer

from kvferry.cli.progress import Progress
from kvferry.planning.site import site_of
from kvferry.setup.types import Setup
from kvferry_deploy.deployment import Deployment, of_plan
from kvferry_deploy.plan import API_KEY, CONTROL_TOKEN, Plan
from kvferry_deploy.status import SUPERVISOR, DeployError, ProcessStatus, State, Status
from kvferry_deploy.store import Origin

TAIL_LINES = 30

Gate = Callable[[str, str | None], None]  # Given a URL and a key. Refuses with a DeployError.


@dataclass(frozen=True)
class Served:
    url: str
    api_key: str | None = field(repr=False)


def origin_of(setup: Setup) -> Origin:
    site = str(Path(setup.site_document.file).resolve()) if setup.site_document else None
    content = setup.source.read_text(errors="surrogateescape") if setup.source.is_file() else ""
    return Origin(str(setup.source), content, site)


@contextmanager
def serving(
    setup: Setup, plan: Plan, gate: Gate | None = None, root: Path | None = None
) -> Iterator[Served]:
    """Runs a plan on its target for the length of the block. `root` is the state folder."""
    require_engine(setup)
    deployment = of_plan(plan, root)
    with launched(deployment, setup, gate=gate) as status, reached(deployment, status) as served:
        yield served


@contextmanager
def reached(deployment: Deployment, status: Status, secret: str = API_KEY) -> Iterator[Served]:
    assert status.url is not None
    with deployment.reach(status.url) as url:
        yield Served(url, deployment.store.kept_secrets().get(secret))


@contextmanager
def launched(
    deployment: Deployment, setup: Setup, detach: bool = False, gate: Gate | None = None
) -> Iterator[Status]:
    """With a `gate`, the router turns clients away until the gate has passed."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    plan, origin = deployment.plan, origin_of(setup)
    deployment.plan = plan.held() if gate else plan
    deployment.start(origin)
    is_detached = False
    try:
        status = _wait_until_ready(deployment)
        if gate:
            with reached(deployment, status, CONTROL_TOKEN) as served:
                gate(served.url, served.api_key)
            status = _moved(deployment, plan, origin)
        if detach:
            deployment.detach()
            is_detached = True
        yield status
    except KeyboardInterrupt:
        typer.echo("Stopping.", err=True)
        raise
    finally:
        if not is_detached:
            deployment.stop()


def changed(deployment: Deployment, plan: Plan, origin: Origin) -> Status:
    """Move a running deployment to a new plan. Whatever goes wrong, it stays up."""
    if deployment.plan.is_held:
        raise DeployError(
            f"{plan.name} has not passed its gate. Wait for the `up` that started it, or if that "
            f"has ended, run `kvferry down {plan.name}`."
        )
    return _moved(deployment, plan, origin)


def _moved(deployment: Deployment, plan: Plan, origin: Origin) -> Status:
    restarts = {process.name: process.restarts for process in deployment.status().processes}
    deployment.update(plan, origin)
    budget_s = (plan.ready_timeout_s + plan.drain_timeout_s) * len(plan.groups)
    for status in _statuses(deployment, budget_s):
        if status.state is State.READY:
            return status
        if status.state in (State.DOWN, State.FAILED):
            raise DeployError(f"{plan.name} was stopped before the change was complete.")
        if failing := [p for p in status.processes if p.restarts > restarts.get(p.name, 0)]:
            show_failures(deployment, failing)
            break
        restarts = {process.name: process.restarts for process in status.processes}
    raise DeployError(
        f"the change to {plan.name} is not complete. What is ready goes on serving, and the rest "
        "is tried again and again. Correct the topology, and run `kvferry up` on it."
    )


def require_engine(setup: Setup) -> None:
    if not setup.is_local or site_of(setup).python:
        return
    needed = [setup.platform.module.partition(".")[0]]
    needed += ["nixl"] * (
        needed == ["vllm"] and setup.connector in ("kvferry", "nixl", "nixl-push")
    )
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise DeployError(
            f"this needs {' and '.join(missing)}, which the `engine` extra installs:\n"
            f"  pip install {shlex.quote(_engine_requirement())}"
        )


def _engine_requirement() -> str:
    """Names the place that this copy came from, since kvferry is not on a package index."""
    origin = json.loads(distribution("kvferry").read_text("direct_url.json") or "{}")
    if "url" not in origin:
        return "kvferry[engine]"
    return f"kvferry[engine] @ {'git+' * ('vcs_info' in origin)}{origin['url']}"


def _statuses(deployment: Deployment, budget_s: float) -> Iterator[Status]:
    """Shows progress until the time is up. Time in a scheduler's queue does not count."""
    deadline = time.monotonic() + budget_s
    with Progress(deployment) as progress:
        while True:
            status = deployment.status()
            progress.show(status)
            yield status
            if status.is_queued:
                deadline = time.monotonic() + budget_s
            if time.monotonic() > deadline:
                return
            time.sleep(deployment.poll_s)


def _wait_until_ready(deployment: Deployment) -> Status:
    plan = deployment.plan
    for status in _statuses(deployment, plan.ready_timeout_s):
        if status.state is not State.STARTING:
            break
    if status.state in (State.READY, State.DEGRADED):
        return status
    if status.failed:
        show_failures(deployment, status.failed)
        raise DeployError(f"{status.failed[0].name} ended during start-up. Everything is stopped.")
    if status.state is not State.STARTING:
        if deployment.store.log(SUPERVISOR).exists():
            show_failures(deployment, [ProcessStatus(SUPERVISOR, SUPERVISOR, State.DOWN, "ended")])
        raise DeployError(f"{plan.name} was stopped before it was ready.")
    show_failures(deployment, (p for p in status.processes if p.state is not State.READY))
    raise DeployError(
        f"{plan.name} was not ready within {plan.ready_timeout_s:g} s, and is stopped. "
        "If it only needs longer, raise `ready_timeout`."
    )


def show_failures(deployment: Deployment, processes: Iterable[ProcessStatus]) -> None:
    for process in processes:
        typer.echo(
            f"\n{process.name}: {process.detail}. The end of {process.log or 'its log'}:", err=True
        )
        lines = [line for _, line in deployment.logs([process.name], 20 * TAIL_LINES, False)]
        # vLLM's last traceback only says that a worker failed; the worker's own comes earlier.
        cause = next((line for line in lines[:-TAIL_LINES] if _is_exception(line)), None)
        for line in [*([cause, "..."] if cause else []), *lines[-TAIL_LINES:]]:
            typer.echo(f"  {line}", err=True)


def _is_exception(line: str) -> bool:
    return "Error: " in line and " ERROR " in line and "raise " not in line
