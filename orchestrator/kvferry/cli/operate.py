"""The commands for a running deployment: `status`, `logs` and `down`."""

import contextlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvferry.cli import common
from kvferry.cli.common import AsJson, SiteFile
from kvferry.files import shipped
from kvferry.findings import InvalidInput, suggest
from kvferry_deploy.status import SUPERVISOR, DeployError, State, Status

if TYPE_CHECKING:
    from kvferry_deploy.deployment import Deployment

Which = Annotated[
    str, typer.Argument(metavar="FILE", help="The topology file, or the deployment's name.")
]


def find_deployment(file: str, site: Path | None) -> Deployment | None:
    """A file that has been edited, broken or deleted since `up` still finds its deployment.

    With a site, so does one that was started from another machine, or from rendered files.
    """
    from kvferry_deploy.deployment import named, of_plan, started_from

    path = shipped.locate(file)
    if running := started_from((path or Path(file)).resolve()):
        return running
    found = named(_name(file))
    if site and path and not (found and found.is_running()):
        elsewhere = of_plan(common.require_plan(common.run_checks(file, site))[1])
        return elsewhere if elsewhere.is_running() else found
    return found


def _name(file: str) -> str:
    from kvferry.files import document
    from kvferry.files.topology import NAME_PATTERN, default_name
    from kvferry_deploy.deployment import named

    if shipped.locate(file) is None and NAME_PATTERN.fullmatch(file) and named(file):
        return file
    path, name = common.topology_path(file), ""
    with contextlib.suppress(InvalidInput):
        name = document.read(path).text("name") or ""
    return name if NAME_PATTERN.fullmatch(name) else default_name(path)


def status(file: Which, site: SiteFile = None, as_json: AsJson = False) -> None:
    """Show a deployment's processes. Exits with 0 only if all of them are ready."""
    deployment = find_deployment(file, site)
    found = _with_pairs(deployment) if deployment else Status(_name(file), State.DOWN)
    if as_json:
        common.print_json(asdict(found))
    else:
        typer.echo(f"{found.name}: {found.state}" + (f" at {found.url}" if found.url else ""))
        width = max((len(process.name) for process in found.processes), default=0)
        for process in found.processes if found.state is not State.DOWN else ():
            notes = {"on": process.host, "pid": process.pid, "restarts": process.restarts}
            words = [f"{word} {value}" for word, value in notes.items() if value]
            line = "  ".join(
                [f"{process.name:{width}}", f"{process.state:8}", *words, process.detail]
            )
            typer.echo(f"  {line.rstrip()}")
        for pair in found.avoided_pairs:
            typer.echo(
                f"  {pair['prefill']} -> {pair['decode']}  {pair['state']}: {pair['reason']}"
            )
    raise typer.Exit(0 if found.state is State.READY else 1)


def _with_pairs(deployment: Deployment) -> Status:
    """Two engines can each be well, and still be kept apart."""
    from kvferry_deploy import control
    from kvferry_deploy.plan import CONTROL_TOKEN

    found, token = deployment.status(), deployment.store.kept_secrets().get(CONTROL_TOKEN)
    if not (token and found.url and found.state in (State.READY, State.DEGRADED)):
        return found
    with contextlib.suppress(DeployError), deployment.reach(found.url) as url:
        pairs = control.call(f"{url}/control/pairs", token).fields.get("items", ())
        if avoided := tuple(pair for pair in pairs if pair["state"] != "healthy"):
            return replace(found, state=State.DEGRADED, avoided_pairs=avoided)
    return found


def logs(
    file: Which,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            help="Processes, replicas, roles or `supervisor`. By default, all processes."
        ),
    ] = None,
    site: SiteFile = None,
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, help="Lines of each log.")] = 100,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing.")] = False,
) -> None:
    """Print the end of a deployment's logs."""
    deployment = find_deployment(file, site)
    roles = {p.name: p.role for p in deployment.status().processes} if deployment else {}
    chosen = [] if names else list(roles)
    if deployment and deployment.store.log(SUPERVISOR).exists():
        roles[SUPERVISOR] = SUPERVISOR
    if deployment is None or not roles:
        typer.echo(f"{file} has no logs, since it is not running.", err=True)
        raise typer.Exit(1)
    for name in names or ():
        found = [n for n, role in roles.items() if role == name or f"{n}-".startswith(f"{name}-")]
        if not found:
            common.wrong_call(f"{deployment.name} has no process {name}; {suggest(name, roles)}")
        chosen += found
    chosen = list(dict.fromkeys(chosen or roles))
    for name, line in deployment.logs(chosen, lines, follow):
        typer.echo(f"{name} | {line}" if len(chosen) > 1 else line)


def down(file: Which, site: SiteFile = None, as_json: AsJson = False) -> None:
    """Stop a deployment, and everything that it started."""
    deployment = find_deployment(file, site)
    name = deployment.name if deployment else _name(file)
    was_running = deployment is not None and deployment.stop()
    if as_json:
        common.print_json({"name": name, "was_running": was_running})
    else:
        typer.echo(f"{name} {'is stopped' if was_running else 'was not running'}.")
