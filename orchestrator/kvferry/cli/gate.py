"""`kvferry gate`."""

from pathlib import Path
from typing import Annotated

import typer

from kvferry.cli import common
from kvferry.cli.common import AsJson


def gate(
    url: Annotated[str, typer.Argument(metavar="URL", help="The router, or any other server.")],
    kind: Annotated[str, typer.Option(help="needle, cache (witness models) or gsm8k.")] = "needle",
    lengths: Annotated[
        str | None, typer.Option(help="In tokens (default 2k,8k,20k,35k, as far as they fit).")
    ] = None,
    seeds: Annotated[int | None, typer.Option(help="Prompts at each length (default 3).")] = None,
    needles: Annotated[int | None, typer.Option(help="In each prompt (default 10).")] = None,
    min_score: Annotated[
        float | None, typer.Option(help="The mean that passes (default 0.8; 1 for cache).")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Of an answer (default 2048).")] = None,
    timeout: Annotated[str | None, typer.Option(help="For each request (default 30m).")] = None,
    ready_timeout: Annotated[
        str | None, typer.Option(help="For the server to come up (default 5m).")
    ] = None,
    pairs: Annotated[
        bool | None, typer.Option(help="Cover every pair of ranks (default: when possible).")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Default: the server's first.")] = None,
    limit: Annotated[int | None, typer.Option(help="gsm8k: questions (default all).")] = None,
    dataset: Annotated[Path | None, typer.Option(help="gsm8k: a folder with the data.")] = None,
    out: Annotated[Path | None, typer.Option(help="Folder for gate.json and gate.html.")] = None,
    as_json: AsJson = False,
) -> None:
    """Prove that a server's answers are right. Exits with 1 if they are wrong or missing.

    Keys come from KVFERRY_API_KEY and KVFERRY_CONTROL_TOKEN, or from your deployment at URL.
    """
    given = dict(locals())

    import asyncio

    from kvferry.gate import page
    from kvferry.gate.options import GateOptions
    from kvferry.gate.running import examine
    from kvferry.gate.server import GateError

    options = common.options_of(GateOptions, given)
    access = common.access_to(url)
    if out:
        out.mkdir(parents=True, exist_ok=True)
    try:
        result = asyncio.run(examine(access, options))
    except GateError as error:
        if as_json:
            common.print_json({"ok": False, "verdict": "no result", "doubt": str(error)})
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None
    if as_json:
        common.print_json(result.model_dump())
    else:
        page.show(result)
        typer.echo(page.conclusion(result))
    if out:
        page.write(out, result)
        typer.echo(f"Wrote {out / 'gate.json'} and {out / 'gate.html'}", err=True)
    raise typer.Exit(0 if result.ok else 1)
