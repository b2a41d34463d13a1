"""The `kvferry` command. Each command imports what it needs when it runs, to start quickly."""

from importlib.metadata import version
from typing import Annotated

import typer

from kvferry.cli import (
    bench,
    demo,
    doctor,
    files,
    gate,
    operate,
    patch,
    render,
    route,
    size,
    sweep,
    up,
)
from kvferry.findings import InvalidInput
from kvferry_deploy.status import DeployError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)

for command in (
    demo.demo,
    files.init,
    files.check,
    files.plan,
    files.schema,
    render.render,
    up.up,
    up.scale,
    operate.status,
    operate.logs,
    operate.down,
    route.route,
    gate.gate,
    bench.bench,
    sweep.sweep,
    sweep.compare,
    size.size,
    patch.patch,
    doctor.doctor,
):
    app.command()(command)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(version("kvferry"))
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Serve a model on separate prefill and decode pools of vLLM, from one YAML file."""


def main() -> None:
    try:
        app(prog_name="kvferry")
    except InvalidInput as invalid:
        typer.echo(invalid, err=True)
        raise SystemExit(1) from None
    except (DeployError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        raise SystemExit(1) from None
