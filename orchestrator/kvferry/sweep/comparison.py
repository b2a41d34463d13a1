"""Sets two sweeps side by side."""

import json
from dataclasses import dataclass
from typing import Any

from kvferry.bench.page import describe
from kvferry.report import Table
from kvferry.sweep import page
from kvferry.sweep.results import CellResult, ResultError, SweepResult

# These say where or how a drafter runs, and not how many of its tokens are accepted.
_INCIDENTAL = (
    "model",
    "enforce_eager",
    "draft_tensor_parallel_size",
    "attention_backend",
    "moe_backend",
)


@dataclass(frozen=True)
class Match:
    """The best cell of each side, at one speculative setting."""

    a: CellResult
    b: CellResult

    def figures(self) -> dict[str, tuple[Any, Any]]:
        a, b = (_figures(cell) for cell in (self.a, self.b))
        return {name: (a[name], b[name]) for name in a}

    def table(self) -> Table:
        rows = [[name, a, b, _ratio(a, b)] for name, (a, b) in self.figures().items()]
        return Table(f"Speculation: {speculation_of(self.a)}", ["", "A", "B", "B / A"], rows)

    def caveats(self) -> list[str]:
        figures = self.figures()
        unequal = (n for n in ("Model", "Workload", "Targets") if figures[n][0] != figures[n][1])
        found = [f"The two differ in {name.lower()}, so the ratios mislead." for name in unequal]
        return found + page.caveats([self.a, self.b])

    def describe(self) -> dict[str, Any]:
        sides = {
            side: {
                "name": cell.name,
                "cards": cell.cards,
                "dies": cell.dies,
                "concurrency": cell.best_concurrency,
                "tokens_per_s_per_card": cell.tokens_per_s_per_die * cell.dies / cell.cards,
                "tokens_per_s_per_die": cell.tokens_per_s_per_die,
            }
            for side, cell in (("a", self.a), ("b", self.b))
        }
        figures = self.figures()
        return sides | {
            "speculation": speculation_of(self.a),
            "b_over_a_per_card": _ratio(*figures["Per card"]),
            "b_over_a_per_die": _ratio(*figures["Per die"]),
            "caveats": self.caveats(),
        }


def _figures(cell: CellResult) -> dict[str, Any]:
    assert cell.best
    summary = cell.best.summary
    facts = {"Cell": cell.name, "Model": cell.model, "Hardware": cell.hardware, "Shape": cell.shape}
    facts |= {"Workload": summary.workload, "Targets": describe(summary.targets)}
    measured = dict(zip(page.POINT_COLUMNS, page.point_row(cell, cell.best), strict=True))
    return {**facts, "Cards": cell.cards, "Dies": cell.dies, **measured}


def _ratio(a: object, b: object) -> float | None:
    return b / a if isinstance(a, int | float) and isinstance(b, int | float) and a else None


def speculation_of(cell: CellResult) -> str:
    settings = {key: value for key, value in cell.speculation.items() if key not in _INCIDENTAL}
    if str(settings.get("method")).endswith("mtp"):  # vLLM has a name for each family's.
        settings["method"] = "mtp"
    return json.dumps(settings, sort_keys=True) if cell.speculation else "none"


def match(a: SweepResult, b: SweepResult) -> list[Match]:
    ours, theirs = _best_by_speculation(a), _best_by_speculation(b)
    if matches := [Match(ours[key], theirs[key]) for key in ours if key in theirs]:
        return matches
    raise ResultError(
        f"speculation differs: A has {' and '.join(ours)}, and B has {' and '.join(theirs)}. That "
        "alone changes tokens/s severalfold. Sweep both with the same `speculative-config`."
    )


def _best_by_speculation(result: SweepResult) -> dict[str, CellResult]:
    cells = [
        cell
        for cell in result.cells
        if cell.status == "done" and cell.best and cell.cards > 0 and cell.dies > 0
    ]
    if not cells:
        raise ResultError(f"the sweep {result.name} has no cell with a passing point.")
    return {speculation_of(c): c for c in sorted(cells, key=lambda c: c.tokens_per_s_per_die)}
