"""Brings a deployment up, and makes sure that it goes down again. `up` and `demo` share this."""

import importlib.util
import json
import shlex
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path

import typer

from kvferry.cli.progress import Progress
from kvferry.setup.types import Setup
from kvferry_deploy import logs
from kvferry_deploy.local.deployment import LocalDeployment
from kvferry_deploy.plan import Plan
from kvferry_deploy.status import DeployError, ProcessStatus, State, Status

POLL_S = 0.25
TAIL_LINES = 30


@contextmanager
def launched(
    deployment: LocalDeployment, setup: Setup, plan: Plan, detach: bool = False
) -> Iterator[Status]:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    deployment.start(plan, setup.source)
    is_detached = False
    try:
        status = _wait_until_ready(deployment, plan)
        deployment.mark_ready()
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


def require_engine(setup: Setup) -> None:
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


def _wait_until_ready(deployment: LocalDeployment, plan: Plan) -> Status:
    deadline = time.monotonic() + plan.ready_timeout_s
    with Progress() as progress:
        while True:
            status = deployment.status()
            progress.show(status)
            if status.state is not State.STARTING or time.monotonic() > deadline:
                break
            time.sleep(POLL_S)
    if status.state is State.READY:
        return status
    if status.failed:
        show_failures(status.failed)
        raise DeployError(f"{status.failed[0].name} ended during start-up. Everything is stopped.")
    if status.state is not State.STARTING:
        raise DeployError(f"{plan.name} was stopped before it was ready.")
    show_failures(p for p in status.processes if p.state is not State.READY)
    raise DeployError(
        f"{plan.name} was not ready within {plan.ready_timeout_s:g} s, and is stopped. "
        "If it only needs longer, raise `ready_timeout`."
    )


def show_failures(processes: Iterable[ProcessStatus]) -> None:
    for process in processes:
        log = Path(process.log)
        typer.echo(f"\n{process.name}: {process.detail}. The end of {log}:", err=True)
        lines = logs.tail(log, 20 * TAIL_LINES)
        # vLLM's last traceback only says that a worker failed; the worker's own comes earlier.
        cause = next((line for line in lines[:-TAIL_LINES] if _is_exception(line)), None)
        for line in [*([cause, "..."] if cause else []), *lines[-TAIL_LINES:]]:
            typer.echo(f"  {line}", err=True)


def _is_exception(line: str) -> bool:
    return "Error: " in line and " ERROR " in line and "raise " not in line
