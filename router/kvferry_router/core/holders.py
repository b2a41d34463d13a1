"""What prefill and decode ranks have in common: a cache, and predictions about it."""

from collections.abc import Collection
from typing import TypeVar, cast

from kvferry_router.core.fleet import Rank
from kvferry_router.core.job import Job, Stay
from kvferry_router.core.ladder import Ladder
from kvferry_router.core.prefixes import Cache, Capacity, Index, Path

_MAX_CANDIDATES = 4
_MAX_NODES = 6
_MANY_HOLDERS = 48
# Beside the longest match, one of less than this share is as good as none.
_MINOR_SHARE = 1 / 16
# Chunks and the engine's blocks end in different places, so a prediction may be off by this much.
_SLACK_TOKENS = 1024


class Holder(Cache):
    __slots__ = ("rank",)

    def __init__(self, rank: Rank, index: Index, shared: Capacity) -> None:
        """Ranks that do not publish their size learn it together, in `shared`."""
        engine = rank.engine
        size = engine.cache_tokens if engine.caches_prefixes else 0
        super().__init__(index, shared if size is None else Capacity(size, size, is_guess=False))
        self.rank = rank

    def receive(self, job: Job, path: Path) -> Stay:
        num_chunks, hit = self.held(path)
        serial = hit.serial if hit and not hit.is_in_use else None
        copy = self.store(job.prompt.keys, job.chunk_tokens, path)
        return Stay(
            num_chunks,
            serial,
            copy,
            copy.leaf if copy else None,
            copy.end if copy else 0,
            job.chunk_tokens,
        )

    def conclude(self, job: Job, stay: Stay, num_output_tokens: int = 0) -> None:
        """The rank has let go of the whole prompt, whatever became of the job's copy meanwhile."""
        copy, keys = stay.copy, job.prompt.keys
        stay.chunk_tokens = job.chunk_tokens
        if copy and (copy.start or copy.end < stay.num_chunks):
            copy.is_in_use = False
            copy = self.store(keys, stay.chunk_tokens, self.index.match(keys))
            stay.leaf = copy.leaf if copy else None
        self.settle(copy, stay.chunk_tokens, job.num_tail_tokens + num_output_tokens)

    def retire(self) -> None:
        self.clear()
        self.capacity, self.is_exact = Capacity(0, 0), False

    def take_back(self, stay: Stay) -> None:
        """The rank may never have computed the prompt."""
        if stay.copy:
            stay.copy.is_in_use = False
            self.shorten(stay.copy, stay.num_hit_chunks)

    def check(self, stay: Stay, num_expected: float, num_cached: float) -> None:
        """Corrects the cache's size by a request's true hit."""
        if self.is_exact:
            return
        slack = _SLACK_TOKENS + 0.2 * num_expected
        if num_cached < num_expected - slack:
            if stay.hit_serial is not None:
                self.note_miss(stay.hit_serial, num_expected - num_cached)
        elif num_cached > num_expected + slack:
            self.capacity.grow(1.1, 2 * num_cached)
        elif num_cached > slack:
            self.capacity.grow(1.003)


H = TypeVar("H", bound=Holder)


def holders_of(path: Path, ladder: Ladder[H]) -> list[H]:
    """A few ranks that hold the most of the path. Of many on one node, the lowest stands in."""
    found: list[H] = []
    heights = ladder.heights
    for node, depth in path[: -_MAX_NODES - 1 : -1]:
        if found and depth < _MINOR_SHARE * path[-1][1]:
            break
        holders = cast(Collection[H], node.holders)
        if len(holders) > _MANY_HOLDERS:
            first = next(filter(holders.__contains__, ladder.items), None)
            holders = [first] if first else []
        elif len(holders) > _MAX_CANDIDATES:
            holders = sorted(filter(heights.__contains__, holders), key=heights.__getitem__)[:2]
        for holder in holders:
            if holder in heights and holder not in found:
                found.append(holder)
        if len(found) >= _MAX_CANDIDATES:
            break
    return found
