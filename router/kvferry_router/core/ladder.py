"""Ranks in order of a number that keeps changing."""

from bisect import bisect_left, bisect_right
from typing import Generic, TypeVar

T = TypeVar("T")


class Ladder(Generic[T]):
    """Among equals, the one that moved longest ago comes first."""

    __slots__ = ("heights", "items", "keys")

    def __init__(self) -> None:
        self.items: list[T] = []
        self.keys: list[float] = []
        self.heights: dict[T, float] = {}

    def add(self, item: T, height: float) -> None:
        at = bisect_right(self.keys, height)
        self.keys.insert(at, height)
        self.items.insert(at, item)
        self.heights[item] = height

    def move(self, item: T, height: float) -> None:
        """Does nothing to an item that is not on the ladder."""
        old = self.heights.get(item)
        if old is not None:
            at = self.items.index(item, bisect_left(self.keys, old))
            del self.keys[at], self.items[at]
            self.add(item, height)

    def next_above(self, height: float) -> float | None:
        at = bisect_right(self.keys, height)
        return self.keys[at] if at < len(self.keys) else None
