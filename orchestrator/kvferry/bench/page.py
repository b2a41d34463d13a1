"""A bench's results as tables and plots."""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from pathlib import Path

from kvferry import report
from kvferry.bench.summary import REQUIRED_SHARE, Outcome, Run, Summary, Targets
from kvferry.report import Lines, Point, Table

_MAX_POINTS = 1500


def tables(summary: Summary) -> list[Table]:
    spreads = {
        "TTFT, s": (summary.ttft_s, 1),
        "TPOT, ms": (summary.tpot_s, 1000),
        "Whole request, s": (summary.latency_s, 1),
        "Time to a 429, s": (summary.rejection_s, 1),
    }
    latencies = [
        [name, *(value * scale for value in astuple(spread))]
        for name, (spread, scale) in spreads.items()
        if spread
    ]
    totals: list[Sequence[object]] = [
        ("Requests", summary.num_requests),
        ("Rejected (429)", summary.num_rejected),
        ("Failed", summary.num_failed),
        ("Concurrency", summary.concurrency),
        ("Offered, requests/s", summary.offered_requests_per_s),
        ("Served, requests/s", summary.requests_per_s),
        ("Input tokens/s", summary.input_tokens_per_s),
        ("Output tokens/s", summary.output_tokens_per_s),
        ("Cached input", summary.cached_share and f"{summary.cached_share:.1%}"),
        ("Targets", describe(summary.targets)),
        ("Within targets", f"{summary.good_share:.1%}"),
        ("Goodput, requests/s", summary.good_requests_per_s),
    ]
    title = f"{summary.workload} on {summary.model}"
    found = [
        Table(title, ["Figure", "Value"], [row for row in totals if row[1] is not None]),
        Table("Latency", ["", "Mean", "p50", "p90", "p99", "Max"], latencies),
        Table("Failures", ["Error", "Requests"], list(summary.errors.items())),
    ]
    return [table for table in found if table.rows]


def search_table(summaries: Sequence[Summary]) -> Table:
    rows = [
        (s.offered_requests_per_s, f"{s.good_share:.1%}", s.ttft_s and s.ttft_s.p99, s.num_rejected)
        for s in summaries
    ]
    columns = ["Requests/s", "Within targets", "p99 TTFT, s", "Rejected"]
    return Table(f"Rates tried; {REQUIRED_SHARE:.0%} passes", columns, rows)


def describe(targets: Targets) -> str:
    parts = [
        targets.ttft_times and f"TTFT {targets.ttft_times:g}x a lone cold prefill",
        targets.ttft_s and f"TTFT {targets.ttft_s:g} s",
        targets.tpot_s and f"TPOT {targets.tpot_s * 1000:g} ms",
    ]
    return ", ".join(part for part in parts if part) or "none"


def write(path: Path, run: Run, summary: Summary, tried: Sequence[Summary] = ()) -> None:
    served = [outcome for outcome in run.outcomes if outcome.error is None]
    shown = served[:: len(served) // _MAX_POINTS + 1]

    def scatter(point: Callable[[Outcome], Point]) -> dict[str, list[Point]]:
        series: dict[str, list[Point]] = {"within targets": [], "missed": []}
        for outcome in shown:
            name = "within targets" if summary.targets.are_met(outcome) else "missed"
            series[name].append(point(outcome))
        return {name: points for name, points in series.items() if points}

    def shares(values: list[float]) -> dict[str, list[Point]]:
        points = [Point(v, 100 * (n + 1) / len(values)) for n, v in enumerate(sorted(values))]
        return {"served": points}

    blocks: list[report.Block] = [*tables(summary)]
    if tried:
        curve = [Point(s.offered_requests_per_s or 0, 100 * s.good_share) for s in tried]
        blocks += [search_table(tried), Lines("Rates", "requests/s", "% within", {"runs": curve})]
    if shown:
        by_time = scatter(lambda o: Point(o.sent_s, o.ttft_s or 0))
        by_size = scatter(lambda o: Point(o.num_input_tokens, o.ttft_s or 0))
        tpots_ms = [o.tpot_s * 1000 for o in shown if o.tpot_s is not None]
        blocks += [
            Lines("TTFT over the run", "sent at, s", "TTFT, s", by_time, is_joined=False),
            Lines("TTFT by prompt", "input tokens", "TTFT, s", by_size, is_joined=False),
            Lines("TTFT", "s", "% of requests", shares([o.ttft_s or 0 for o in shown])),
            *([Lines("TPOT", "ms", "% of requests", shares(tpots_ms))] if tpots_ms else []),
        ]
    report.write(path, f"Bench: {summary.workload}", blocks)
