"""Expands a topology's `sweep` into one topology for each cell."""

import itertools
import json
from collections import Counter
from dataclasses import dataclass, replace

from kvferry.files import editing
from kvferry.files.document import Document, Node
from kvferry.sweep.options import CellSpec, SweepOptions

Override = tuple[str, Node]  # A dotted key, and its value.


@dataclass(frozen=True)
class Cell:
    name: str
    source: Document  # Its lines are those of the user's file.
    concurrency: list[int]


def expand(source: Document, options: SweepOptions) -> list[Cell]:
    sweep = editing.child(source.root, "sweep")
    listed, matrix = (editing.child(sweep, key) for key in ("cells", "matrix"))
    specs: list[tuple[CellSpec, list[Override]]] = [(CellSpec(), [])]
    if listed and options.cells:
        own = (_items(node, *CellSpec.model_fields) for node in listed.value)
        specs = list(zip(options.cells, own, strict=True))
    axes = [
        [(key, value) for value in (node.value if isinstance(node.value, list) else [node])]
        for key, node in _items(matrix)
    ]
    cells = []
    for (spec, overrides), crossed in itertools.product(specs, itertools.product(*axes)):
        root = editing.without(source.root, "sweep")
        for key, node in (*overrides, *crossed):
            root = editing.put(root, key.split("."), node)
        words = [spec.name] if spec.name else map(_label, overrides)
        name = " ".join([*words, *map(_label, crossed)]) or "as written"
        cells.append(Cell(name, replace(source, root=root), spec.concurrency))
    return _named_apart(cells)


def _items(node: Node | None, *but: str) -> list[Override]:
    return [item for item in ((node and node.value) or {}).items() if item[0] not in but]


def _label(override: Override) -> str:
    key, node = override
    key = key.replace("aggregated.", "").replace("engine.", "")
    if isinstance(node.value, dict):
        inner = " ".join(map(_label, node.value.items()))
        return inner if key in ("aggregated", "engine") else f"{key}({inner})"
    return f"{key}={node.text or json.dumps(node.plain())}"


def _named_apart(cells: list[Cell]) -> list[Cell]:
    seen: Counter[str] = Counter()
    for index, cell in enumerate(cells):
        seen[cell.name] += 1
        if seen[cell.name] > 1:
            cells[index] = replace(cell, name=f"{cell.name} ({seen[cell.name]})")
    return cells
