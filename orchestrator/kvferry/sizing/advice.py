"""Puts sizing together, and words it."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from kvferry import checks
from kvferry.files import editing
from kvferry.files.document import Node
from kvferry.memory.budget import batch_tokens
from kvferry.report import Table
from kvferry.setup.types import Setup
from kvferry.sizing import fitting, layouts
from kvferry.sizing.capacity import Demand
from kvferry.sizing.layouts import Layout
from kvferry.sizing.shapes import Shape, changed, shapes_of
from kvferry.sweep.simulation import calibration_of

NUM_CELLS = 6


@dataclass(frozen=True)
class Advice:
    setup: Setup
    demand: Demand
    shapes: list[Shape]
    layouts: list[Layout]
    basis: str

    def topology(self) -> Node:
        """The file, with these layouts as its sweep's cells."""
        sizes = {
            "input_tokens": self.demand.input_tokens,
            "output_tokens": self.demand.output_tokens,
        }
        sweep = sizes | {"matrix": None, "trace": None, "cells": [x.cell() for x in self.layouts]}
        return changed(self.setup.document, {"sweep": sweep}).root

    def tables(self) -> list[Table]:
        facts = self.describe()
        return [
            Table(
                title,
                [key.replace("_per_", "/").replace("_", " ").capitalize() for key in rows[0]],
                [list(row.values()) for row in rows],
            )
            for title, rows in (
                ("Shapes that fit, for one replica", facts["shapes"]),
                ("Layouts; the first is the advice", facts["layouts"]),
            )
            if rows
        ]

    def describe(self) -> dict[str, Any]:
        dies_per_card = self.setup.hardware.dies_per_card
        shapes = [
            {
                "pool": shape.pool.role,
                "shape": shape.pool.shape,
                "cards": shape.devices / dies_per_card,
                "cache_tokens": shape.cache_tokens,
                "requests_per_s": shape.capacity.requests_per_s,
                "limit": shape.capacity.limit,
                "timing": _trust(shape.is_calibrated),
            }
            for shape in self.shapes
        ]
        advised = [
            {
                "layout": layout.name,
                "cards": (cards := math.ceil(layout.devices / dies_per_card)),
                "requests_per_s": layout.requests_per_s,
                "tokens_per_s_per_card": layout.requests_per_s * self.demand.output_tokens / cards,
                "limit": layout.bottleneck,
                "timing": _trust(layout.is_calibrated),
            }
            for layout in self.layouts
        ]
        cells = [layout.cell() for layout in self.layouts]
        return {
            "ok": bool(cells),
            "basis": self.basis,
            "shapes": shapes,
            "layouts": advised,
            "cells": cells,
        }


def _trust(is_calibrated: bool) -> str:
    return "calibrated" if is_calibrated else "UNCALIBRATED"


def advise(setup: Setup, max_cards: int, samples: list[fitting.Sample]) -> Advice:
    first, *_, last = [*setup.pools.values()] * 2
    calibration, measured = calibration_of(setup, last), None
    basis = f"published figures for {calibration.source}"
    if samples:
        num_ranks = last.dp * last.replicas
        measured = fitting.fit(calibration.timing, samples, batch_tokens(setup, first), num_ranks)
        basis = "your bench results, which hold for the file's own shapes"
    sweep, router = setup.topology.sweep, setup.topology.router
    ttft_s = router.ttft_slo
    if isinstance(ttft_s, str):
        timing = measured or calibration.timing
        ttft_s = float(ttft_s[:-1]) * timing.lone_ttft_s(
            sweep.input_tokens, batch_tokens(setup, first)
        )
    demand = Demand(
        sweep.input_tokens, sweep.output_tokens, ttft_s or math.inf, router.tpot_slo or math.inf
    )
    max_devices = max_cards * setup.hardware.dies_per_card
    shapes = [shapes_of(setup, role, max_devices, demand, measured) for role in setup.pools]
    passing = (x for x in layouts.ranked(shapes, max_devices) if _passes_check(setup, x))
    best = list(itertools.islice(passing, NUM_CELLS))
    return Advice(setup, demand, list(itertools.chain(*shapes)), best, basis)


def _passes_check(setup: Setup, layout: Layout) -> bool:
    keys = editing.without(editing.node_of(layout.cell()), "name").plain()
    source = changed(setup.document, keys)
    return checks.check(source, setup.site, setup.site_document).plan is not None
