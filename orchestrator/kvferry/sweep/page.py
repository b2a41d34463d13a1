"""A sweep's results as tables and plots."""

import json
from pathlib import Path

from kvferry import report
from kvferry.bench.page import describe
from kvferry.report import Lines, Table, Text
from kvferry.sweep.results import CellResult, Point, SweepResult

POINT_COLUMNS = [
    "Concurrency",
    "Tokens/s",
    "Per card",
    "Per die",
    "Per user",
    "p90 TTFT, s",
    "p90 TPOT, ms",
]


def point_row(cell: CellResult, point: Point | None) -> list[float | None]:
    if point is None:
        return [None] * len(POINT_COLUMNS)
    rate, ttft, tpot = point.tokens_per_s, point.summary.ttft_s, point.summary.tpot_s
    return [
        *(point.concurrency, rate, rate / cell.cards, rate / cell.dies, point.user_tokens_per_s),
        *(ttft.p90 if ttft else None, 1000 * tpot.p90 if tpot else None),
    ]


def caveats(cells: list[CellResult]) -> list[str]:
    sources = dict.fromkeys(cell.simulation for cell in cells if cell.simulation)
    found = [f"SIMULATED: these engines have {source}." for source in sources]
    if ungated := [cell.name for cell in cells if cell.points and not cell.gate]:
        found.append(f"No gate checked the answers of: {'; '.join(ungated)}.")
    return found


def overview(result: SweepResult) -> Table:
    cells = sorted(result.cells, key=lambda cell: -cell.tokens_per_s_per_die)
    rows = [
        [cell.name, cell.status, cell.cards or None, cell.dies or None, *point_row(cell, cell.best)]
        for cell in cells
    ]
    title = "The best passing point of each cell, in output tokens"
    return Table(title, ["Cell", "Status", "Cards", "Dies", *POINT_COLUMNS], rows)


def frontier(cells: dict[str, CellResult]) -> Lines:
    series = {
        name: [
            report.Point(
                speed,
                point.tokens_per_s / cell.cards,
                f"{point.concurrency}{'' if point.passed else ' (miss)'}",
            )
            for point in cell.points
            if (speed := point.user_tokens_per_s)
        ]
        for name, cell in cells.items()
        if cell.points
    }
    title = "Throughput against interactivity; points show their concurrency"
    return Lines(title, "Tokens/s per user", "Output tokens/s per GPU (card)", series)


def _cell_blocks(cell: CellResult) -> list[report.Block]:
    gate = f"Gate: {cell.gate['kind']}, {cell.gate['verdict']}." if cell.gate else ""
    facts = [
        " on ".join(filter(None, (cell.shape, cell.hardware))),
        gate,
        f"{cell.status}: {cell.reason}",
    ]
    rows = [[*point_row(cell, point), "yes" if point.passed else "no"] for point in cell.points]
    return [
        Text(cell.name, "\n".join(filter(None, facts))),
        *([Table("", [*POINT_COLUMNS, "Passes"], rows)] if rows else []),
        Text("Topology", cell.topology, is_verbatim=True),
        *([Text("Plan", json.dumps(cell.plan, indent=1), is_verbatim=True)] if cell.plan else []),
    ]


def write(path: Path, result: SweepResult) -> None:
    summaries = (point.summary for cell in result.cells for point in cell.points)
    methods = dict.fromkeys(f"{s.workload}. Targets: {describe(s.targets)}." for s in summaries)
    blocks = [
        Text("", "\n".join([*caveats(result.cells), *methods])),
        overview(result),
        frontier({cell.name: cell for cell in result.cells}),
        *(block for cell in result.cells for block in _cell_blocks(cell)),
    ]
    report.write(path, f"Sweep: {result.name}", blocks)
