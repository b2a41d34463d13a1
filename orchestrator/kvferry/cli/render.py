"""`kvferry render`."""

import importlib
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from kvferry.cli import common
from kvferry.cli.common import AsJson, File, SiteFile

_RENDERERS = {
    "docker": "docker.compose",
    "slurm": "slurm.script",
    "kubernetes": "kubernetes.manifests",
}


class Form(StrEnum):
    DOCKER = "docker"
    SLURM = "slurm"
    KUBERNETES = "kubernetes"
    IMAGE = "image"


def render(
    file: File,
    to: Annotated[Form, typer.Option(help="What to write.")],
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder to write to.")],
    site: SiteFile = None,
    as_json: AsJson = False,
) -> None:
    """Write files that run a topology without this command, or that build its image."""
    target = None if to is Form.IMAGE else to.value
    setup, plan = common.require_plan(common.run_checks(file, site, target), as_json)
    if target not in (None, plan.cluster.target):
        common.wrong_call(f"{site} has the target {plan.cluster.target}, and --to says {to}.")
    if target and setup.topology.gate:
        typer.echo("warning: only `up` runs the `gate`. These files open without it.", err=True)
    out.mkdir(parents=True, exist_ok=True)
    if to is Form.IMAGE:
        from kvferry import image

        paths = image.render(setup, out)
    else:
        texts = importlib.import_module(f"kvferry_deploy.{_RENDERERS[to]}").render(plan)
        paths = [out / name for name in texts]
        for path in paths:
            path.write_text(texts[path.name])
    if as_json:
        common.print_json({"files": list(map(str, paths))})
    else:
        typer.echo("\n".join(f"Wrote {path}" for path in paths))
