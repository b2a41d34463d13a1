"""Divides a budget of devices between the pools."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvferry.sizing.shapes import Shape

MAX_REPLICAS = 4096


@dataclass(frozen=True)
class Layout:
    pools: tuple[tuple[Shape, int], ...]  # Each with its replicas.

    @property
    def rates(self) -> list[float]:
        return [shape.capacity.requests_per_s * replicas for shape, replicas in self.pools]

    @property
    def requests_per_s(self) -> float:
        return min(self.rates)

    @property
    def bottleneck(self) -> str:
        shape, _ = self.pools[self.rates.index(self.requests_per_s)]
        return f"{shape.pool.role}: {shape.capacity.limit}"

    @property
    def devices(self) -> int:
        return sum(shape.devices * replicas for shape, replicas in self.pools)

    @property
    def is_calibrated(self) -> bool:
        return all(shape.is_calibrated for shape, _ in self.pools)

    @property
    def name(self) -> str:
        return " + ".join(f"{n} {s.pool.role[0].upper()} {s.pool.shape}" for s, n in self.pools)

    def cell(self) -> dict[str, Any]:
        pools = {shape.pool.role: {"replicas": n} | shape.keys for shape, n in self.pools}
        return {"name": self.name, **{str(role): keys for role, keys in pools.items()}}


def ranked(shapes: list[list[Shape]], max_devices: int) -> Iterator[Layout]:
    """The best division of the best shapes, the divisions next to it, and then the best of each
    other choice of shapes. A figure that is calibrated goes before any that is not."""
    choices = [_divisions(choice, max_devices) for choice in itertools.product(*shapes)]
    choices = [sorted(layouts, key=_merit, reverse=True) for layouts in choices if layouts]
    choices.sort(key=lambda layouts: (layouts[0].is_calibrated, _merit(layouts[0])), reverse=True)
    for index, layouts in enumerate(choices):
        yield from layouts[: 1 if index else 3]


def _merit(layout: Layout) -> tuple[float, float]:
    return round(layout.requests_per_s, 9), max(layout.rates)


def _divisions(shapes: tuple[Shape, ...], max_devices: int) -> list[Layout]:
    """Those around the ratio at which both pools serve the same rate."""
    if not all(shape.capacity.requests_per_s for shape in shapes):
        return []
    *first, last = shapes
    if not first:
        return [Layout(((last, min(max_devices // last.devices, MAX_REPLICAS)),))]
    costs = [shape.devices / shape.capacity.requests_per_s for shape in shapes]
    most = min((max_devices - last.devices) // first[0].devices, MAX_REPLICAS)
    balanced = min(int(max_devices * costs[0] / sum(costs) / first[0].devices), most)
    counts = range(max(balanced - 2, 1), min(balanced + 3, most) + 1)
    left = [(max_devices - count * first[0].devices) // last.devices for count in counts]
    return [
        Layout(((first[0], count), (last, min(rest, MAX_REPLICAS))))
        for count, rest in zip(counts, left, strict=True)
    ]
