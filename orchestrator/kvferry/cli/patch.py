"""`kvferry patch`."""

from pathlib import Path
from typing import Annotated

import typer

from kvferry.cli.common import AsJson


def patch(
    action: Annotated[str, typer.Argument(help="list, status, diff, apply or revert.")] = "status",
    ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ID]...", help="The patches; `list` shows them all."),
    ] = None,
    require: Annotated[
        bool, typer.Option("--require", help="Fail unless each patch is applied or present.")
    ] = False,
    root: Annotated[
        Path | None, typer.Option(help="A vllm folder, in place of the installed one.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Apply, revert and report patches to the source of vLLM."""
    from kvferry_engines.patches import command

    raise typer.Exit(command.run(action, ids or [], root, require, as_json))
