"""Arguments and steps that several commands share."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from kvferry.files import shipped
from kvferry.findings import Finding, InvalidInput, closest

if TYPE_CHECKING:
    from pydantic import BaseModel

    from kvferry.checks import Outcome
    from kvferry.files.document import Document
    from kvferry.files.site import Site
    from kvferry.setup.types import Setup
    from kvferry.urls import Access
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
    running: Plan | None = None,
) -> Outcome:
    from kvferry.files import document

    path = topology_path(file)
    return check_document(
        lambda: document.read(path), site_file, target, port=port, running=running
    )


def check_document(
    read: Callable[[], Document], site_file: Path | None, target: str | None, **options: Any
) -> Outcome:
    """`target` is the one to assume when there is no site file."""
    from kvferry import checks

    try:
        site, site_source = site_at(site_file, target)
        return checks.check(read(), site, site_source, **options)
    except InvalidInput as invalid:
        return checks.Outcome(invalid.findings)


def site_at(file: Path | None, target: str | None = None) -> tuple[Site | None, Document | None]:
    from kvferry.files.site import Site
    from kvferry.setup.loading import read_site

    if file is None:
        return Site.model_validate({"target": target}) if target else None, None
    if file.is_dir() or not file.exists():
        wrong_call(f"the site file {file} does not exist.")
    return read_site(file)


def options_of[ModelT: BaseModel](model: type[ModelT], given: Mapping[str, Any]) -> ModelT:
    """Reads a command's options as the keys of the same names would be read from a file."""
    from pydantic import ValidationError

    values = {k: v for k, v in given.items() if k in model.model_fields and v is not None}
    try:
        return model.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        flag = str(fault["loc"][0]).replace("_", "-")
        wrong_call(f"--{flag}: {fault['msg'].removeprefix('Value error, ')}.")


def access_to(url: str) -> Access:
    from kvferry import urls

    try:
        return urls.access_to(url)
    except ValueError as error:
        wrong_call(f"the URL cannot be used: {error}.")


def require_plan(outcome: Outcome, as_json: bool = False) -> tuple[Setup, Plan]:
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
