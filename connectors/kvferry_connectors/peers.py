"""The prefill engines that a decode rank reads from.

Whatever waits here is a generator that yields while it waits, so one thread runs many loads.
"""

import itertools
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import TypeVar

from kvferry_connectors.layout import Layout
from kvferry_connectors.messages import Hello, Question, RankInfo, Refused, Reply, Welcome
from kvferry_connectors.pairing import Mismatch, Route, pair
from kvferry_connectors.side_channel import Client
from kvferry_connectors.transport import Connection, Transport

CONNECT_TIMEOUT_S = 5.0
REPLY_TIMEOUT_S = 20.0
IDLE_TIMEOUT_S = 600.0

T = TypeVar("T")
Waiting = Generator[None, None, T]
question_ids = itertools.count()


class LoadError(Exception):
    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason  # A metric's label.


def ask(client: Client, question: Question, check: Callable[[], None]) -> Waiting[Reply]:
    """`check` raises to stop waiting."""
    began = time.monotonic()
    while not client.is_connected():
        if time.monotonic() - began > CONNECT_TIMEOUT_S:
            raise LoadError("unreachable", f"nothing listens at {client.address}")
        check()
        yield
    client.ask(question)
    try:
        while (reply := client.reply_to(question.id)) is None:
            if not client.is_connected() or time.monotonic() - began > REPLY_TIMEOUT_S:
                raise LoadError("unreachable", f"prefill at {client.address} did not answer")
            check()
            yield
    finally:
        client.forget(question.id)
    if isinstance(reply, Refused):
        raise LoadError("refused", f"prefill at {client.address} refused: {reply.reason}")
    return reply


@dataclass
class Peer:
    address: str
    ranks: list[RankInfo]
    routes: list[Route]
    connections: dict[int, Connection] = field(default_factory=dict)
    clients: dict[int, Client] = field(default_factory=dict)
    num_loads: int = 0
    used_at: float = field(default_factory=time.monotonic)
    broken: bool = False

    def close(self) -> None:
        for connection in self.connections.values():
            connection.close()
        for client in self.clients.values():
            client.close()


class Peers:
    def __init__(self, layout: Layout, transport: Transport, name: str, spread: int) -> None:
        self._layout, self._transport, self._transport_name = layout, transport, name
        self._spread = spread
        self._by_incarnation: dict[str, Peer] = {}

    def find(self, address: str, incarnation: str, check: Callable[[], None]) -> Waiting[Peer]:
        if incarnation not in self._by_incarnation:
            client = Client(address)
            try:
                welcome = yield from ask(client, Hello(next(question_ids)), check)
            finally:
                client.close()
            if not isinstance(welcome, Welcome) or welcome.incarnation != incarnation:
                raise LoadError(
                    "restarted", f"prefill at {address} has restarted since this prompt"
                )
            if incarnation not in self._by_incarnation:  # Another load may have been quicker.
                self._add(address, welcome)
        if self._by_incarnation[incarnation].broken:
            raise LoadError("transport", f"the connection to prefill at {address} has failed")
        return self._by_incarnation[incarnation]

    def sweep(self, everything: bool = False) -> None:
        """A connection can pin a dead engine's GPU memory, so none outlives its use for long."""
        for incarnation, peer in list(self._by_incarnation.items()):
            idle = time.monotonic() - peer.used_at > IDLE_TIMEOUT_S
            gone = idle or not all(client.is_connected() for client in peer.clients.values())
            if everything or (peer.num_loads == 0 and (peer.broken or gone)):
                self._by_incarnation.pop(incarnation).close()

    def _add(self, address: str, welcome: Welcome) -> None:
        if (theirs := welcome.ranks[0].transport) != self._transport_name:
            raise Mismatch(f"transport is {theirs} on prefill but {self._transport_name} on decode")
        routes = pair([rank.layout for rank in welcome.ranks], self._layout, self._spread)
        peer = self._by_incarnation[welcome.incarnation] = Peer(
            address, welcome.ranks, routes, broken=True
        )
        for rank in {route.rank for route in routes}:
            peer.clients[rank] = Client(welcome.ranks[rank].gather_address)
            peer.connections[rank] = self._transport.connect(welcome.ranks[rank].endpoint)
        peer.broken = False
