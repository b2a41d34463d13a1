"""The engines that the router knows, their ranks, and the pairs that they form."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from kvferry_router.core.breaker import Breaker
from kvferry_router.record import Connector, EngineRecord

State = Literal["starting", "proving", "ready", "down", "draining", "removed"]
PairState = Literal["healthy", "avoided", "quarantined"]
_MAX_RETIRED = 10_000


@dataclass(eq=False, slots=True)
class Rank:
    """One DP rank, the unit of placement. `index` is global."""

    engine: "Engine"
    index: int
    load: int = 0
    last_turn: int = 0
    canary_s: float = 0.0


class Engine:
    """One run of the server behind one URL."""

    def __init__(self, name: str, record: EngineRecord, default_connector: Connector) -> None:
        self.name = name
        self.declared = record
        self.connector = record.dialect.connector or default_connector
        self.ranks: list[Rank] = []
        self.breaker = Breaker(is_open=True, reason="it has not been probed yet")
        self.model: str | None = None
        self.max_model_len: int | None = None
        # The size of each rank's cache, if the engine publishes it.
        self.cache_tokens: int | None = None
        self.caches_prefixes = True
        # Once set, it goes with every request, and so hides what the prefix cache held before.
        self.cache_salt = ""
        # Caches that it holds for decode engines, as far as the router can tell.
        self.num_leases = 0
        self.is_live = self.is_draining = self.is_removed = self.is_warm = False
        # Requests may wait for a settling engine: its verdict is moments away.
        self.is_settling = True
        self.down_since_s: float | None = None
        self.up_since_s = 0.0
        self.learn(record)

    def learn(self, record: EngineRecord) -> None:
        """Takes the declared record, completed with what the engine says of itself."""
        self.record = record
        indexes = range(record.ranks.first, record.ranks.first + record.ranks.count)
        known = {rank.index: rank for rank in self.ranks}
        self.ranks = [known.get(index) or Rank(self, index) for index in indexes]

    @property
    def load(self) -> int:
        return sum(rank.load for rank in self.ranks)

    @property
    def state(self) -> State:
        if self.is_removed:
            return "removed"
        if self.is_draining:
            return "draining"
        if not self.is_live:
            return "starting" if self.down_since_s is None else "down"
        return "proving" if self.breaker.is_open else "ready"

    @property
    def reason(self) -> str:
        if self.is_removed or self.is_draining:
            return f"it is {self.state}"
        return self.breaker.reason or "it has served a real request"

    def go_down(self, now_s: float, reason: str) -> None:
        if self.is_live:
            self.down_since_s = now_s
        self.is_live = self.is_settling = False
        # Without an incarnation, nothing says that what comes back is the same process.
        self.is_warm = self.is_warm and bool(self.declared.incarnation)
        self.breaker.distrust(now_s, reason)

    def come_up(self, now_s: float) -> None:
        self.is_live = self.is_settling = True
        self.down_since_s, self.up_since_s = None, now_s
        self.breaker.distrust(now_s, "it is up, and its first request has not finished yet")


@dataclass(eq=False, slots=True)
class Pair:
    """A prefill and a decode engine. Trials use the two ranks that last failed."""

    prefill: Rank
    decode: Rank
    breaker: Breaker = field(default_factory=Breaker)
    # Why its answers are not trusted. A trial cannot lift this, as it does not read the answer.
    quarantine: str = ""
    canary_s: float = 0.0

    @property
    def state(self) -> PairState:
        if self.quarantine:
            return "quarantined"
        return "avoided" if self.breaker.is_open else "healthy"

    @property
    def reason(self) -> str:
        return self.quarantine or self.breaker.reason

    @property
    def name(self) -> str:
        return f"{self.prefill.engine.name} -> {self.decode.engine.name}"


class Fleet:
    def __init__(self, default_connector: Connector) -> None:
        self.engines: dict[str, Engine] = {}
        self.pairs: dict[tuple[Engine, Engine], Pair] = {}
        # Names and incarnations that a launcher's repeated registration must not bring back.
        self.retired: dict[tuple[str, str], None] = {}
        self.prefill_ranks: list[Rank] = []
        self.decode_ranks: list[Rank] = []
        self.listeners: list[Callable[[], None]] = []
        self._default_connector = default_connector

    def register(self, name: str, record: EngineRecord) -> Engine:
        known = self.engines.get(name)
        if known and known.declared == record:
            return known
        engine = Engine(name, record, self._default_connector)
        if (name, record.incarnation) in self.retired:
            engine.is_removed = True
            return engine
        if known and known.declared.incarnation == record.incarnation:
            engine.is_draining, engine.is_warm = known.is_draining, known.is_warm
        elif known:
            self._retire(known)
        for other in list(self.engines.values()):
            if other is known or other.record.url == record.url:
                self._forget(other)
        self.engines[name] = engine
        self.refresh()
        return engine

    def drain(self, engine: Engine) -> None:
        engine.is_draining = True
        self.refresh()

    def remove(self, engine: Engine) -> None:
        self._retire(engine)
        self._forget(engine)
        self.refresh()

    def refresh(self) -> None:
        """To be called after any change in the state of an engine or a pair."""
        ready = [rank for e in self.engines.values() if e.state == "ready" for rank in e.ranks]
        self.prefill_ranks = [rank for rank in ready if rank.engine.record.role == "prefill"]
        self.decode_ranks = [rank for rank in ready if rank.engine.record.role != "prefill"]
        for listener in self.listeners:
            listener()

    def pair(self, prefill: Rank, decode: Rank) -> Pair:
        key = prefill.engine, decode.engine
        pair = self.pairs.get(key)
        if pair is None:
            pair = self.pairs[key] = Pair(prefill, decode)
        return pair

    def can_hand_off(self, prefill: Engine, decode: Engine) -> bool:
        pair = self.pairs.get((prefill, decode))
        return prefill.connector == decode.connector and (not pair or pair.state == "healthy")

    def partners(self, engine: Engine) -> list[Engine]:
        """The running engines that could share a handoff with `engine`, proven ones first."""
        role = "decode" if engine.record.role == "prefill" else "prefill"
        found = [
            other
            for other in self.engines.values()
            if other.record.role == role and other.connector == engine.connector and other.is_live
        ]
        return sorted(found, key=lambda other: (other.state != "ready", other.load))

    @property
    def is_settling(self) -> bool:
        return any(e.is_settling and not e.is_draining for e in self.engines.values())

    def why_unusable(self) -> str:
        if not self.engines:
            return "no engine is registered"
        troubles = [f"{e.name}: {e.reason}" for e in self.engines.values() if e.state != "ready"]
        troubles += [f"{p.name}: {p.reason}" for p in self.pairs.values() if p.state != "healthy"]
        return "; ".join(troubles[:4]) or "no prefill and decode engine share a connector"

    def _retire(self, engine: Engine) -> None:
        if engine.declared.incarnation:
            self.retired[engine.name, engine.declared.incarnation] = None
        if len(self.retired) > _MAX_RETIRED:
            del self.retired[next(iter(self.retired))]

    def _forget(self, engine: Engine) -> None:
        engine.is_removed = True
        del self.engines[engine.name]
        self.pairs = {key: pair for key, pair in self.pairs.items() if engine not in key}
