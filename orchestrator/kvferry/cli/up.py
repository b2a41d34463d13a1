"""`kvferry up` and `kvferry scale`."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvferry.cli import common, operate
from kvferry.cli.common import AsJson, File, SiteFile
from kvferry_deploy.status import DeployError, State, Status

if TYPE_CHECKING:
    from kvferry.cli.launching import Gate
    from kvferry.setup.types import Setup
    from kvferry_deploy.deployment import Deployment

POLLS_PER_WATCH = 4  # A ready deployment is looked at less often than one that starts.
MAX_REPLICAS = 4096

Replicas = Annotated[int | None, typer.Option(min=1, max=MAX_REPLICAS, help="How many replicas.")]


def up(
    file: File,
    site: SiteFile = None,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Return once it is ready, and leave it running.")
    ] = False,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="The router's port.")] = None,
    gate: Annotated[
        str | None,
        typer.Option(metavar="KIND", help="needle, cache or gsm8k: to pass before clients get in."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Launch a topology. It is ready when every engine has served a real handoff.

    If the file's deployment is running and the file has changed, the change is rolled out.
    """
    from kvferry.cli.launching import changed, launched, origin_of, require_engine
    from kvferry_deploy.deployment import already_running, of_plan, started_from

    running = started_from(common.topology_path(file).resolve())
    outcome = common.run_checks(
        file, site, "local", port, running=running.plan if running else None
    )
    setup, plan = common.require_plan(outcome, as_json)
    required = _gate(setup, gate)
    if running and running.name == plan.name:
        if running.plan == plan:
            raise already_running(plan.name)
        if required:
            raise DeployError(
                f"{plan.name} is serving, so a change would reach clients before its gate. "
                f"Nothing was changed. Run `kvferry down {plan.name}` first, or remove `gate` "
                "and run `kvferry gate` after the change."
            )
        _report(changed(running, plan, origin_of(setup)), setup.model.name, as_json)
        return
    require_engine(setup)
    deployment = of_plan(plan)
    with launched(deployment, setup, detach, required) as status:
        hint = f"Stop it with: kvferry down {plan.name}" if detach else "Ctrl-C stops it."
        _report(status, setup.model.name, as_json, hint)
        if not detach:
            _watch(deployment)


def scale(
    file: operate.Which,
    prefill: Replicas = None,
    decode: Replicas = None,
    aggregated: Replicas = None,
    site: SiteFile = None,
    as_json: AsJson = False,
) -> None:
    """Change the number of replicas in a running deployment. Those that go are drained first."""
    from kvferry.cli.launching import changed, origin_of
    from kvferry.files import document
    from kvferry_deploy.plan import ROUTER
    from kvferry_deploy.store import Origin

    given = {"prefill": prefill, "decode": decode, "aggregated": aggregated}
    if not (asked := {role: count for role, count in given.items() if count}):
        common.wrong_call("say what to scale: --prefill N, --decode N or --aggregated N.")
    deployment = operate.find_deployment(file, site)
    if deployment is None or not deployment.is_running():
        raise DeployError(f"{file} is not running. Start it with `kvferry up`.")
    roles = [group.role for group in deployment.plan.groups if group.role != ROUTER]
    if absent := asked.keys() - roles:
        common.wrong_call(f"{deployment.name} has no {min(absent)} pool.")
    origin = deployment.store.read(Origin)  # None if it was started from rendered files.
    site = site or (Path(origin.site) if origin and origin.site else None)

    def read() -> document.Document:
        if origin is None:
            return document.read(common.topology_path(file))
        return document.parse(origin.content.encode(errors="surrogateescape"), origin.source)

    running, counts = deployment.plan, {role: roles.count(role) for role in roles}
    options = {"port": running.router.ports["HTTP"], "running": running}
    now, then = (
        common.check_document(read, site, "local", replicas=replicas, **options)
        for replicas in (counts, counts | asked)
    )
    setup, plan = common.require_plan(then, as_json)
    if now.plan and now.plan.groups != running.groups and not running.is_held:
        raise DeployError(
            f"{running.name} runs with other settings than its files now give, so scaling would "
            "restart it. Nothing was changed. Roll the change out with `kvferry up` first."
        )
    _report(changed(deployment, plan, origin or origin_of(setup)), setup.model.name, as_json)


def _gate(setup: Setup, kind: str | None) -> Gate | None:
    if not (kind or setup.topology.gate):
        return None
    from kvferry.gate.options import GateOptions
    from kvferry.gate.running import before_opening, options_for

    asked = common.options_of(GateOptions, {"kind": kind}).kind if kind else None
    return before_opening(options_for(setup, asked))


def _report(status: Status, model: str, as_json: bool, hint: str = "") -> None:
    if as_json:
        common.print_json(asdict(status))
        return
    key = status.api_key_file and f"Clients need the API key in {status.api_key_file}"
    typer.echo("\n".join(filter(None, [f"Ready: {status.url}/v1 serves {model}", key, hint])))


def _watch(deployment: Deployment) -> None:
    """Report each change until the deployment is stopped."""
    from kvferry.cli.launching import show_failures

    seen: dict[str, State] = {}
    while (status := deployment.status()).state not in (State.DOWN, State.FAILED):
        for process in status.processes:
            if seen.get(process.name, State.READY) is not process.state:
                typer.echo(f"{process.name}: {process.state} {process.detail}", err=True)
            seen[process.name] = process.state
        time.sleep(POLLS_PER_WATCH * deployment.poll_s)
    if status.failed:
        show_failures(deployment, status.failed)
        raise typer.Exit(1)
