"""`kvferry sweep` and `kvferry compare`."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvferry.cli import common
from kvferry.cli.common import AsJson, File, SiteFile
from kvferry_deploy.status import DeployError

if TYPE_CHECKING:
    from kvferry.sweep.runner import Sweep

Results = Annotated[Path, typer.Argument(help="A sweep's folder, or its sweep.json.")]


def sweep(
    file: File,
    site: SiteFile = None,
    out: Annotated[
        Path | None, typer.Option(help="Folder for the results (default sweep-NAME).")
    ] = None,
    simulate: Annotated[
        bool, typer.Option("--simulate", help="Use simulated engines, on this machine.")
    ] = False,
    speed: Annotated[
        float | None,
        typer.Option(min=0.01, max=1000, help="With --simulate: run this much faster."),
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Run cells that failed before again.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only check the cells.")] = False,
    as_json: AsJson = False,
) -> None:
    """Launch, gate and measure each cell of a topology's `sweep`. Run it again to resume.

    Exits with 1 if a cell was refused or failed.
    """
    import msgspec

    from kvferry.sweep import page
    from kvferry.sweep.results import ResultError

    if speed and not simulate:
        common.wrong_call("--speed goes with --simulate.")
    try:
        prepared = _prepare(file, site, out, (speed or 1.0) if simulate else None, retry_failed)
    except ResultError as error:
        raise DeployError(f"{error} Remove it to measure that cell again.") from None
    if not dry_run:
        with _locked(prepared.folder):
            prepared.run()
    result = prepared.result()
    faulty = [cell for cell in result.cells if cell.status in ("refused", "failed")]
    if as_json:
        common.print_json(msgspec.to_builtins(result))
    else:
        page.overview(result).print()
        for line in [*(f"{c.name}: {c.reason}" for c in faulty), *page.caveats(result.cells)]:
            typer.echo(line)
    if not dry_run:
        typer.echo(f"Wrote sweep.json and sweep.html in {prepared.folder}", err=True)
    raise typer.Exit(1 if faulty else 0)


def _prepare(
    file: str, site: Path | None, out: Path | None, speed: float | None, retry_failed: bool
) -> Sweep:
    from kvferry.bench import BenchError, traces
    from kvferry.files import document, schema
    from kvferry.files.topology import Topology, default_name
    from kvferry.sweep.cells import expand
    from kvferry.sweep.runner import Sweep

    path = common.topology_path(file)
    source = document.read(path)
    topology = schema.validate(Topology, source)
    name, options = topology.name or default_name(path), topology.sweep
    try:
        trace = (
            traces.read_trace(path.parent / options.trace.expanduser()) if options.trace else None
        )
    except BenchError as error:
        common.wrong_call(f"{error}.")
    folder = out or Path(f"sweep-{name}")
    prepared = Sweep(name, options, folder, *common.site_at(site), trace=trace, speed=speed)
    for cell in expand(source, options):
        prepared.add(cell, retry_failed)
    return prepared


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    (folder / "cells").mkdir(parents=True, exist_ok=True)
    with (folder / "cells" / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DeployError(f"another sweep is writing to {folder}.") from None
        yield


def compare(
    a: Results,
    b: Results,
    out: Annotated[Path | None, typer.Option(help="Folder for compare.html.")] = None,
    as_json: AsJson = False,
) -> None:
    """Set the best cells of two sweeps side by side, per card and per die.

    Exits with 1 if they have no speculative setting in common.
    """
    from kvferry import report
    from kvferry.sweep import comparison, page, results

    try:
        sides = results.load_sweep(a), results.load_sweep(b)
    except results.ResultError as error:
        common.wrong_call(str(error))
    try:
        matches = comparison.match(*sides)
    except results.ResultError as error:
        if as_json:
            common.print_json({"ok": False, "error": str(error)})
        raise DeployError(str(error)) from None
    blocks: list[report.Block] = []
    for match in matches:
        caveats = "\n".join(match.caveats())
        curves = page.frontier({f"A: {match.a.name}": match.a, f"B: {match.b.name}": match.b})
        blocks += report.Text("", caveats), match.table(), curves
        if not as_json:
            match.table().print()
            typer.echo(caveats)
    if as_json:
        common.print_json({"ok": True, "matches": [match.describe() for match in matches]})
    if out:
        report.write(out / "compare.html", f"{sides[0].name} and {sides[1].name}", blocks)
