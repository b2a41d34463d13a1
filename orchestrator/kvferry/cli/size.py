"""`kvferry size`."""

from pathlib import Path
from typing import Annotated

import typer

from kvferry.cli import common
from kvferry.cli.common import AsJson, File, SiteFile

Tokens = Annotated[int | None, typer.Option(min=1, max=1 << 24, help="Default: the sweep's.")]


def size(
    file: File,
    gpus: Annotated[
        int | None,
        typer.Option(min=1, max=16384, help="The budget, in cards (default the file's)."),
    ] = None,
    input_tokens: Tokens = None,
    output_tokens: Tokens = None,
    ttft_slo: Annotated[
        str | None, typer.Option(help="As 5s or 3x. Default: the router's.")
    ] = None,
    tpot_slo: Annotated[str | None, typer.Option(help="As 50ms. Default: the router's.")] = None,
    bench: Annotated[
        list[Path] | None, typer.Option(help="Results of `kvferry bench` on FILE. Repeatable.")
    ] = None,
    site: SiteFile = None,
    out: Annotated[
        Path | None, typer.Option(help="Write a new topology, with the advice as its sweep.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Advise on shapes and on the ratio of prefill to decode. Exits with 1 if nothing fits."""
    from kvferry.files import document, editing
    from kvferry.sizing.advice import advise
    from kvferry.sizing.fitting import read_sample
    from kvferry.sizing.shapes import changed
    from kvferry.sweep.results import ResultError
    from kvferry_router.settings import RouterOptions

    if out and out.exists():
        common.wrong_call(f"{out} exists. Give --out a new name.")
    common.options_of(RouterOptions, {"ttft_slo": ttft_slo, "tpot_slo": tpot_slo})
    given: dict[str, dict[str, object]] = {
        "sweep": {"input_tokens": input_tokens, "output_tokens": output_tokens},
        "router": {"ttft_slo": ttft_slo, "tpot_slo": tpot_slo},
    }
    keys = {
        section: {key: value for key, value in values.items() if value}
        for section, values in given.items()
        if any(values.values())
    }
    path = common.topology_path(file)
    outcome = common.check_document(lambda: changed(document.read(path), keys), site, None)
    # The file's own shape need not fit: finding one that does is the point.
    setup = (
        outcome.setup
        if outcome.budgets and outcome.setup
        else common.require_plan(outcome, as_json)[0]
    )
    devices = sum(pool.replicas * pool.devices_per_replica for pool in setup.pools.values())
    try:
        samples = [read_sample(result) for result in bench or ()]
        advice = advise(setup, gpus or -(-devices // setup.hardware.dies_per_card), samples)
    except ResultError as error:
        common.wrong_call(str(error))
    if as_json:
        common.print_json(advice.describe())
    else:
        for table in advice.tables():
            table.print()
        typer.echo(f"These are estimates, from {advice.basis}. `kvferry sweep` measures them.")
    if not advice.layouts:
        for finding in outcome.findings:
            typer.echo(finding, err=True)
        typer.echo("No layout fits the budget and meets the targets.", err=True)
        raise typer.Exit(1)
    if out:
        out.write_text(editing.dump(advice.topology()), encoding="utf-8")
        typer.echo(f"Wrote {out}. Next: kvferry sweep {out}", err=True)
    elif not as_json:
        sweep = editing.node_of({"sweep": advice.topology().plain()["sweep"]})
        typer.echo(f"\n{editing.dump(sweep)}", nl=False)
