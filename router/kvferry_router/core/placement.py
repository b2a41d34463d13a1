"""A request's route, and the choice of last resort: the least loaded ranks that work together."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field
from operator import attrgetter

from kvferry_router.core.fleet import Engine, Fleet, Pair, Rank
from kvferry_router.core.job import Job, Prompt

Party = Engine | Pair
_by_load = attrgetter("load", "last_turn")
_turns = itertools.count(1)


@dataclass(slots=True)
class Need:
    """What a request asks of a route. `avoid` holds the parties that have failed it."""

    wants_handoff: bool = True
    avoid: Collection[Party] = ()
    must_avoid: bool = False
    engine: Engine | None = None
    prompt: Prompt = field(default_factory=Prompt)
    # The client's own, if it gave one.
    session_id: str | None = None

    @property
    def is_particular(self) -> bool:
        return bool(self.avoid) or self.engine is not None


class Route:
    """A reservation. It adds load to its ranks once, and takes it back once."""

    __slots__ = (
        "_holds_decode",
        "_holds_prefill",
        "decode",
        "header_lines",
        "job",
        "pair",
        "prefill",
    )

    def __init__(
        self, fleet: Fleet, prefill: Rank | None, decode: Rank, job: Job | None = None
    ) -> None:
        self.prefill, self.decode, self.job = prefill, decode, job
        self.header_lines = b""
        self.pair = fleet.pair(prefill, decode) if prefill else None
        self._holds_prefill = self._holds_decode = True
        decode.load += 1
        decode.last_turn = next(_turns)
        if prefill:
            prefill.load += 1
            prefill.last_turn = decode.last_turn

    @property
    def parties(self) -> tuple[Party, ...]:
        if self.prefill and self.pair:
            return self.prefill.engine, self.decode.engine, self.pair
        return (self.decode.engine,)

    def release_prefill(self) -> None:
        if self.prefill and self._holds_prefill:
            self._holds_prefill = False
            self.prefill.load -= 1

    def release(self) -> None:
        self.release_prefill()
        if self._holds_decode:
            self._holds_decode = False
            self.decode.load -= 1


def choose(fleet: Fleet, need: Need) -> tuple[Rank | None, Rank] | None:
    choice = _choose(fleet, need, need.avoid)
    if choice is None and need.avoid and not need.must_avoid:
        return _choose(fleet, need, ())
    return choice


def _choose(fleet: Fleet, need: Need, avoid: Collection[Party]) -> tuple[Rank | None, Rank] | None:
    decodes = need.engine.ranks if need.engine else fleet.decode_ranks
    if avoid:
        decodes = [rank for rank in decodes if rank.engine not in avoid]
    while decodes:
        decode = min(decodes, key=_by_load)
        if not need.wants_handoff or decode.engine.record.role == "aggregated":
            return None, decode
        if prefill := _choose_prefill(fleet, decode.engine, avoid):
            return prefill, decode
        decodes = [rank for rank in decodes if rank.engine is not decode.engine]
    return None


def _choose_prefill(fleet: Fleet, decode: Engine, avoid: Collection[Party]) -> Rank | None:
    prefills = fleet.prefill_ranks
    while prefills:
        prefill = min(prefills, key=_by_load)
        engine = prefill.engine
        is_avoided = avoid and (engine in avoid or fleet.pairs.get((engine, decode)) in avoid)
        if not is_avoided and fleet.can_hand_off(engine, decode):
            return prefill
        prefills = [rank for rank in prefills if rank.engine is not engine]
    return None
