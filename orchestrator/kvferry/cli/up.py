"""`kvferry up`."""

import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from kvferry.cli import common
from kvferry.cli.common import AsJson, File, SiteFile
from kvferry_deploy.status import State

if TYPE_CHECKING:
    from kvferry_deploy.local.deployment import LocalDeployment

WATCH_INTERVAL_S = 1.0


def up(
    file: File,
    site: SiteFile = None,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Return once it is ready, and leave it running.")
    ] = False,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="The router's port.")] = None,
    as_json: AsJson = False,
) -> None:
    """Launch a topology. It is ready when every engine has served a real handoff."""
    from kvferry.cli.launching import launched, require_engine
    from kvferry_deploy.local.deployment import LocalDeployment

    setup, plan = common.require_plan(common.run_checks(file, site, "local", port), as_json)
    require_engine(setup)
    deployment = LocalDeployment(plan.name)
    with launched(deployment, setup, plan, detach=detach) as status:
        if as_json:
            common.print_json(asdict(status))
        else:
            typer.echo(f"Ready: {status.url}/v1 serves {setup.model.name}")
            if status.api_key_file:
                typer.echo(f"Clients need the API key in {status.api_key_file}")
            typer.echo(f"Stop it with: kvferry down {plan.name}" if detach else "Ctrl-C stops it.")
        if not detach:
            _watch(deployment)


def _watch(deployment: "LocalDeployment") -> None:
    """Report each change until the deployment is stopped or can no longer serve."""
    from kvferry.cli.launching import show_failures

    seen: dict[str, State] = {}
    while (status := deployment.status()).state not in (State.DOWN, State.FAILED):
        for process in status.processes:
            if seen.get(process.name, State.READY) is not process.state:
                typer.echo(f"{process.name}: {process.state} {process.detail}", err=True)
            seen[process.name] = process.state
        time.sleep(WATCH_INTERVAL_S)
    if status.failed:
        show_failures(status.failed)
        raise typer.Exit(1)
