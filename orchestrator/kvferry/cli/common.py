"""Arguments and steps that several commands share."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from kvferry.files import shipped
from kvferry.findings import Finding, InvalidInput, closest

if TYPE_CHECKING:
    from kvferry.checks import Outcome
    from kvferry.files.document import Document
    from kvferry.setup.types import Setup
    from kvferry_deploy.plan import Plan

File = Annotated[
    str, typer.Argument(metavar="FILE", help="A topology file, or a shipped topology's name.")
]
SiteFile = Annotated[
    Path | None,
    typer.Option("--site", envvar="KVFERRY_SITE", help="The site file: where to run."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def wrong_call(message: str) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(2)


def print_json(value: Any) -> None:
    typer.echo(json.dumps(value, indent=2))


def topology_path(file: str) -> Path:
    if path := shipped.locate(file):
        return path
    match = closest(file, shipped.topologies())
    hint = f"Did you mean `{match}`?" if match else "`kvferry init` lists those."
    wrong_call(f"{file} is neither a file nor a shipped topology. {hint}")


def run_checks(
    file: str,
    site_file: Path | None,
    target: str | None = None,
    port: int | None = None,
    running: "Plan | None" = None,
) -> "Outcome":
    from kvferry.files import document

    path = topology_path(file)
    return check_document(
        lambda: document.read(path), site_file, target, port=port, running=running
    )


def check_document(
    read: "Callable[[], Document]", site_file: Path | None, target: str | None, **options: Any
) -> "Outcome":
    """`target` is the one to assume when there is no site file."""
    from kvferry import checks
    from kvferry.files.site import Site
    from kvferry.setup.loading import read_site

    if site_file is not None and (site_file.is_dir() or not site_file.exists()):
        wrong_call(f"the site file {site_file} does not exist.")
    try:
        assumed = Site.model_validate({"target": target}) if target else None
        site, site_source = read_site(site_file) if site_file else (assumed, None)
        return checks.check(read(), site, site_source, **options)
    except InvalidInput as invalid:
        return checks.Outcome(invalid.findings)


def require_plan(outcome: "Outcome", as_json: bool = False) -> tuple["Setup", "Plan"]:
    """Show the findings on standard error, and stop if one is an error."""
    for finding in outcome.findings:
        typer.echo(finding, err=True)
    if outcome.setup is None or outcome.plan is None:
        if as_json:
            print_json({"ok": False, "findings": findings_json(outcome.findings)})
        raise typer.Exit(1)
    return outcome.setup, outcome.plan


def findings_json(findings: list[Finding]) -> list[dict[str, Any]]:
    return [(fields := asdict(finding)).pop("at") | fields for finding in findings]
