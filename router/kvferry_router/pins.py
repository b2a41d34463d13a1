"""The `x-kvferry-*` headers name the ranks that served a request, or that are to serve it."""

from collections.abc import Mapping
from dataclasses import dataclass

from kvferry_router.core.fleet import Fleet, Rank
from kvferry_router.core.placement import Route
from kvferry_router.errors import GatewayError, Headers
from kvferry_router.handoffs import PROTOCOLS

_PREFILL, _PREFILL_RANK = b"x-kvferry-prefill", b"x-kvferry-prefill-rank"
_DECODE, _DECODE_RANK = b"x-kvferry-decode", b"x-kvferry-decode-rank"
_NAMES = frozenset((_PREFILL, _PREFILL_RANK, _DECODE, _DECODE_RANK))


def route_headers(route: Route) -> Headers:
    decode, prefill = route.decode, route.prefill
    headers = [(_DECODE, decode.engine.name.encode()), (_DECODE_RANK, b"%d" % decode.index)]
    if prefill:
        headers += (_PREFILL, prefill.engine.name.encode()), (_PREFILL_RANK, b"%d" % prefill.index)
    return headers


@dataclass(frozen=True)
class Pin:
    """A request's own choice of ranks. It skips the queue and is tried once, there only."""

    headers: Mapping[bytes, bytes]

    @classmethod
    def asked_in(cls, headers: Mapping[bytes, bytes]) -> "Pin | None":
        return None if _NAMES.isdisjoint(headers) else cls(headers)

    def route(self, fleet: Fleet, skip_reason: str | None) -> Route:
        """Any running engine will do: one that gets no traffic is the one most worth testing."""
        decode = self._rank(fleet, _DECODE, _DECODE_RANK)
        if _PREFILL not in self.headers and _PREFILL_RANK not in self.headers:
            return Route(fleet, None, decode)
        prefill = self._rank(fleet, _PREFILL, _PREFILL_RANK)
        giver, taker = prefill.engine, decode.engine
        roles = giver.record.role, taker.record.role
        if roles != ("prefill", "decode") or giver.connector != taker.connector:
            raise _invalid(f"{giver.name} cannot hand off to {taker.name}")
        for engine in (giver, taker):
            if missing := PROTOCOLS[engine.connector].missing_from(engine.record):
                raise _invalid(f"{engine.name} cannot take part in a handoff, as {missing}")
        if skip_reason:
            raise _invalid(f"one handoff cannot carry this request ({skip_reason})")
        return Route(fleet, prefill, decode)

    def _rank(self, fleet: Fleet, name_header: bytes, rank_header: bytes) -> Rank:
        engine = fleet.engines.get(self.headers.get(name_header, b"").decode("latin-1"))
        if engine is None:
            raise _invalid(f"{name_header.decode()} must name an engine of /control/ranks")
        if not engine.is_live:
            raise GatewayError(503, "no_route", f"{engine.name} is down: {engine.reason}.")
        ranks = {b"%d" % rank.index: rank for rank in engine.ranks}
        rank = ranks.get(self.headers.get(rank_header, next(iter(ranks))))
        if rank is None:
            first, last = engine.ranks[0].index, engine.ranks[-1].index
            raise _invalid(f"{rank_header.decode()} must be from {first} to {last}")
        return rank


def _invalid(problem: str) -> GatewayError:
    return GatewayError(400, "invalid_pin", f"The request cannot be pinned: {problem}.")
