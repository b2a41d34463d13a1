"""`kvferry bench`: latency and goodput of any OpenAI-compatible server."""

import math
import os
import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvferry.cli.common import AsJson, print_json, wrong_call

if TYPE_CHECKING:
    from kvferry.bench import Endpoint, Targets, Workload
    from kvferry.bench.summary import Run

_DEFAULT_REQUESTS = 200
_DEFAULT_CONCURRENCY = 8
_LAG_WARNING_S = 0.25
# Room for a chat template, and for a tokenizer that splits some words.
_CONTEXT_SHARE = 0.97


class ApiName(StrEnum):
    COMPLETIONS = "completions"
    CHAT = "chat"
    TOKEN_IDS = "token-ids"


def bench(
    url: Annotated[str, typer.Argument(metavar="URL", help="The router, or any other server.")],
    trace: Annotated[
        Path | None, typer.Option(help="Replay a Mooncake (.jsonl) or Azure (.csv) trace.")
    ] = None,
    agentic: Annotated[bool, typer.Option("--agentic", help="Generate agents' sessions.")] = False,
    input_tokens: Annotated[
        int, typer.Option(min=1, max=1 << 24, help="Without a trace: a prompt's length.")
    ] = 1024,
    output_tokens: Annotated[int, typer.Option(min=1, help="And an answer's length.")] = 128,
    requests: Annotated[
        int | None,
        typer.Option(min=1, max=10**6, help="How many (default 200, or all of a trace)."),
    ] = None,
    rate: Annotated[float | None, typer.Option(help="Open loop: requests a second.")] = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, help="Closed loop: sessions at a time (default 8).")
    ] = None,
    search: Annotated[
        bool, typer.Option("--search", help="Find the highest rate with 90% within the targets.")
    ] = False,
    ttft_slo: Annotated[
        str | None, typer.Option(help="As 5s, or 3x a lone cold prefill, which is then timed.")
    ] = None,
    tpot_slo: Annotated[str | None, typer.Option(help="As 50ms.")] = None,
    api: Annotated[ApiName, typer.Option(help="How prompts are sent.")] = ApiName.COMPLETIONS,
    model: Annotated[str | None, typer.Option(help="Default: the server's first.")] = None,
    seed: Annotated[int, typer.Option(help="Of the generated sessions.")] = 0,
    out: Annotated[
        Path | None, typer.Option(help="Folder for bench.json and bench.html (default bench-TIME).")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure TTFT, TPOT and goodput. The key is read from KVFERRY_API_KEY.

    Exits 1 if a request fails, or if fewer than 90% meet the targets given.
    """
    if trace and agentic:
        wrong_call("give --trace or --agentic, not both.")
    if concurrency and (rate is not None or search):
        wrong_call("--concurrency is a closed loop, so it goes with neither --rate nor --search.")
    if rate is not None and not 0 < rate < math.inf:
        wrong_call("--rate must be above 0.")
    if search and not (ttft_slo or tpot_slo):
        wrong_call("--search needs --ttft-slo or --tpot-slo.")
    targets = _targets(ttft_slo, tpot_slo)

    import uvloop

    from kvferry.bench import BenchError, Endpoint, lone_prefill, traces, workloads

    key = os.environ.get("KVFERRY_API_KEY", "").split(",")[0].strip()
    endpoint = Endpoint(url, key or None, model, api.value)
    try:
        workload = traces.read_trace(trace).first(requests or 1 << 62) if trace else None
    except BenchError as error:
        wrong_call(f"{error}.")
    count = requests or _DEFAULT_REQUESTS
    try:
        context_tokens = uvloop.run(_context_tokens(endpoint))
        if agentic:
            workload = workloads.agentic(count, context_tokens, seed)
        workload = workload or workloads.uniform(count, input_tokens, output_tokens)
        if rate or search:
            workload = workload.at_rate(rate or workload.rate or 1.0)
        elif concurrency or not trace:
            workload = workload.at_concurrency(concurrency or _DEFAULT_CONCURRENCY)
        folder = out or Path(time.strftime("bench-%Y%m%d-%H%M%S"))
        folder.mkdir(parents=True, exist_ok=True)
        if targets.ttft_times:
            typer.echo("Timing lone cold prompts.", err=True)
        targets = uvloop.run(lone_prefill(endpoint, workload, targets))
        runs = _search(endpoint, workload, targets) if search else [_play(endpoint, workload)]
    except BenchError as error:
        typer.echo(f"error: {error}.", err=True)
        raise typer.Exit(1) from None
    raise typer.Exit(_conclude(runs, targets, search, folder, as_json))


def _targets(ttft_slo: str | None, tpot_slo: str | None) -> Targets:
    from pydantic import ValidationError

    from kvferry.bench import Targets

    try:
        return Targets.of(ttft_slo, tpot_slo)
    except ValidationError as error:
        fault = error.errors()[0]
        flag = str(fault["loc"][0]).replace("_", "-")
        wrong_call(f"--{flag}: {fault['msg'].removeprefix('Value error, ')}.")


async def _context_tokens(endpoint: Endpoint) -> int:
    from kvferry.bench.client import connected

    async with connected(endpoint) as client:
        return int((client.max_context_tokens or 1 << 17) * _CONTEXT_SHARE)


def _play(endpoint: Endpoint, workload: Workload) -> Run:
    import resource

    import uvloop
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from kvferry.bench import Outcome, run

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    console, total = Console(stderr=True), workload.num_requests
    label = f"{workload.rate:.3g} requests/s" if workload.rate else "Requests"
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task(label, total=total)

        def advance(_: Outcome) -> None:
            bar.advance(task)
            done = int(bar.tasks[0].completed)
            if not console.is_terminal and done * 10 // total > (done - 1) * 10 // total:
                typer.echo(f"{label}: {done} of {total} done", err=True)

        return uvloop.run(run(endpoint, workload, advance))


def _search(endpoint: Endpoint, workload: Workload, targets: Targets) -> list[Run]:
    from kvferry.bench.search import highest_rate

    runs = []

    def passes(rate: float) -> bool:
        runs.append(_play(endpoint, workload.at_rate(rate)))
        return runs[-1].summary(targets).meets_targets

    highest_rate(passes, workload.rate or 1.0)
    return sorted(runs, key=lambda run: run.offered_requests_per_s or 0)


def _conclude(
    runs: list[Run], targets: Targets, is_search: bool, folder: Path, as_json: bool
) -> int:
    """Shows and saves the fastest run that passed, or else the slowest. Returns the exit code."""
    import msgspec

    from kvferry.bench import page

    summaries = [run.summary(targets) for run in runs]
    best = max((n for n, summary in enumerate(summaries) if summary.meets_targets), default=0)
    run, summary, tried = runs[best], summaries[best], summaries if is_search else []
    result: dict[str, Any] = msgspec.to_builtins(summary)
    goodput = summary.offered_requests_per_s if summary.meets_targets else None
    if is_search:
        result |= {"goodput_requests_per_s": goodput, "tried": msgspec.to_builtins(tried)}
    (folder / "bench.json").write_bytes(msgspec.json.encode(result | {"requests": run.outcomes}))
    page.write(folder / "bench.html", run, summary, tried)
    if as_json:
        print_json(result)
    else:
        for table in [*page.tables(summary), *([page.search_table(tried)] if tried else [])]:
            table.print()
        if is_search:
            typer.echo(f"Highest passing rate: {goodput:.3g}/s" if goodput else "No rate passed.")
    if summary.max_send_lag_s > _LAG_WARNING_S:
        lag = f"{summary.max_send_lag_s:.2f} s"
        typer.echo(f"warning: this client fell up to {lag} behind its schedule.", err=True)
    typer.echo(f"Wrote {folder / 'bench.json'} and {folder / 'bench.html'}", err=True)
    has_targets = targets.ttft_s or targets.ttft_times or targets.tpot_s
    return int(summary.num_failed > 0 or bool(has_targets and not summary.meets_targets))
