"""The commands that only read or write files: `init`, `check`, `plan` and `schema`."""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from kvferry.cli import common
from kvferry.cli.common import AsJson, File, SiteFile
from kvferry.files import shipped
from kvferry.findings import suggest


def init(
    name: Annotated[str | None, typer.Argument(help="A shipped topology to copy here.")] = None,
    out: Annotated[Path | None, typer.Option(help="Where to put the copy.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the shipped topologies, or copy one to edit."""
    paths = shipped.topologies()
    if name is None:
        _list_topologies(paths, as_json)
        return
    if name not in paths:
        common.wrong_call(f"no shipped topology is named {name}; {suggest(name, paths)}")
    copy = out / paths[name].name if out and out.is_dir() else out or Path(paths[name].name)
    if copy.exists():
        common.wrong_call(f"{copy} exists, and was left alone. Name another file with --out.")
    copy.write_bytes(paths[name].read_bytes())
    if as_json:
        common.print_json({"name": name, "file": str(copy)})
    else:
        typer.echo(f"Wrote {copy}. Edit it, then run: kvferry check {shlex.quote(str(copy))}")


def _list_topologies(paths: dict[str, Path], as_json: bool) -> None:
    from kvferry.files import document

    rows = []
    for name, path in paths.items():
        source = document.read(path)
        rows.append({"name": name} | {key: source.text(key) for key in ("model", "hardware")})
    if as_json:
        common.print_json(rows)
        return
    width = max(map(len, paths))
    for row in rows:
        typer.echo(f"{row['name']:{width}}  {row['hardware']:13} {row['model']}")
    typer.echo("\nCopy one with: kvferry init NAME")


def check(file: File, site: SiteFile = None, as_json: AsJson = False) -> None:
    """Find every fault that can be found without hardware."""
    outcome = common.run_checks(file, site)
    memory = {role: budget.describe() for role, budget in outcome.budgets.items()}
    if as_json:
        findings = common.findings_json(outcome.findings)
        common.print_json({"ok": outcome.plan is not None, "findings": findings, "memory": memory})
    else:
        for finding in outcome.findings:
            typer.echo(finding)
        for role, figures in memory.items():
            typer.echo(f"{role}, estimated for each device: {_memory_text(figures)}")
        if plan := outcome.plan:
            engines, hosts = len(plan.groups) - 1, len(plan.hosts)
            typer.echo(f"{file}: ok, {_count(engines, 'engine')} on {_count(hosts, 'host')}")
    raise typer.Exit(0 if outcome.plan else 1)


def _memory_text(figures: dict[str, Any]) -> str:
    parts = {
        "weights_gib": "weights {} GiB",
        "kv_gib": "KV cache {} GiB",
        "kv_bytes_per_token": "{:,.0f} bytes a token",
        "pool_tokens": "{:,} tokens in a rank's pool",
    }
    known = (text.format(figures[key]) for key, text in parts.items() if figures[key] is not None)
    return ", ".join(known) or "unknown, since the model is not in the catalog or on this machine"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def plan(file: File, site: SiteFile = None, as_json: AsJson = False) -> None:
    """Show every process that would run, with its flags, variables and ports."""
    from kvferry.planning.report import describe

    _, compiled = common.require_plan(common.run_checks(file, site), as_json)
    report = describe(compiled)
    if as_json:
        common.print_json(report)
        return
    typer.echo(f"# {report['name']} at {report['url']}")
    for process in report["processes"]:
        typer.echo("\n" + _as_shell(process))


def _as_shell(process: dict[str, Any]) -> str:
    ports = ", ".join(map(str, process["ports"])) or "none"
    lines = [f"{name}={shlex.quote(value)}" for name, value in process["env"].items()]
    lines = [" ".join(["env", *(f"-u {name}" for name in process["unset"])]), *lines, ""]
    for word in process["argv"]:
        if word.startswith("--"):
            lines.append("")
        lines[-1] = f"{lines[-1]} {shlex.quote(word)}".lstrip()
    heading = f"# {process['name']} on {process['host']}; ports: {ports}"
    return "\n".join([heading, *map(shlex.join, process["setup"]), " \\\n  ".join(lines)])


class Kind(StrEnum):
    TOPOLOGY = "topology"
    SITE = "site"


def schema(kind: Annotated[Kind, typer.Argument()] = Kind.TOPOLOGY) -> None:
    """Print the JSON Schema of a file, for completion in an editor."""
    from kvferry.files.json_schema import json_schema

    common.print_json(json_schema(kind))
