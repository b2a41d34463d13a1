"""The commands for a running deployment: `status`, `logs` and `down`."""

import contextlib
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvferry.cli import common
from kvferry.cli.common import AsJson, SiteFile
from kvferry.files import shipped
from kvferry.findings import InvalidInput, suggest
from kvferry_deploy.status import State

if TYPE_CHECKING:
    from kvferry_deploy.local.deployment import LocalDeployment

Which = Annotated[
    str, typer.Argument(metavar="FILE", help="The topology file, or the deployment's name.")
]


def find_deployment(file: str) -> "LocalDeployment":
    """A file that has been edited, broken or deleted since `up` still finds its deployment."""
    from kvferry.files import document
    from kvferry.files.topology import NAME_PATTERN, default_name
    from kvferry_deploy.local.deployment import LocalDeployment

    path = shipped.locate(file)
    if running := LocalDeployment.started_from((path or Path(file)).resolve()):
        return running
    if path is None:
        if NAME_PATTERN.fullmatch(file) and LocalDeployment(file).status().processes:
            return LocalDeployment(file)
        path = common.topology_path(file)
    name = ""
    with contextlib.suppress(InvalidInput):
        name = document.read(path).text("name") or ""
    return LocalDeployment(name if NAME_PATTERN.fullmatch(name) else default_name(path))


def status(file: Which, site: SiteFile = None, as_json: AsJson = False) -> None:
    """Show a deployment's processes. Exits with 0 only if all of them are ready."""
    found = find_deployment(file).status()
    if as_json:
        common.print_json(asdict(found))
    else:
        typer.echo(f"{found.name}: {found.state}" + (f" at {found.url}" if found.url else ""))
        width = max((len(process.name) for process in found.processes), default=0)
        for process in found.processes if found.state is not State.DOWN else ():
            pid = f"pid {process.pid}" if process.pid else ""
            line = f"  {process.name:{width}}  {process.state:9} {pid:12} {process.detail}"
            typer.echo(line.rstrip())
    raise typer.Exit(0 if found.state is State.READY else 1)


def logs(
    file: Which,
    names: Annotated[
        list[str] | None, typer.Argument(help="Processes, replicas or roles. By default, all.")
    ] = None,
    site: SiteFile = None,
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, help="Lines of each log.")] = 100,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing.")] = False,
) -> None:
    """Print the end of a deployment's logs. They outlast the deployment."""
    from kvferry_deploy import logs as reader

    deployment = find_deployment(file)
    paths = {process.name: Path(process.log) for process in deployment.status().processes}
    if not paths:
        typer.echo(f"{deployment.name} has no logs, since it has not been started.", err=True)
        raise typer.Exit(1)
    chosen: dict[str, Path] = {}
    for name in names or paths:
        if not (found := {n: p for n, p in paths.items() if f"{n}-".startswith(f"{name}-")}):
            common.wrong_call(f"{deployment.name} has no process {name}; {suggest(name, paths)}")
        chosen |= found
    for name, line in reader.follow(chosen, lines, lambda: follow and deployment.is_running()):
        typer.echo(f"{name} | {line}" if len(chosen) > 1 else line)


def down(file: Which, site: SiteFile = None, as_json: AsJson = False) -> None:
    """Stop a deployment, and everything that it started."""
    deployment = find_deployment(file)
    was_running = deployment.stop()
    if as_json:
        common.print_json({"name": deployment.name, "was_running": was_running})
    else:
        typer.echo(f"{deployment.name} {'is stopped' if was_running else 'was not running'}.")
