"""One replica with its seats and ports, and the processes that it is made of."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from kvferry.flags.values import parse_integer
from kvferry.planning.hosts import Hosts, Seat
from kvferry.planning.shape import Balancing, Shape
from kvferry.setup.types import Pool, Setup


@dataclass(frozen=True)
class Member:
    """One `vllm serve` of a replica."""

    name: str
    node_index: int
    position: int  # Among the replica's processes on its node.
    host: str
    devices: tuple[int, ...]
    ranks: range  # The global DP ranks whose schedulers it runs.
    serves_http: bool


@dataclass
class Replica:
    name: str
    setup: Setup
    pool: Pool
    shape: Shape
    seats: list[Seat]
    hosts: Hosts
    _ports: dict[str, int] = field(default_factory=dict)

    def port(self, use: str, count: int = 1, asked: Any = None) -> int:
        """The first of `count` ports for one use, the same on every node. `asked` is the user's."""
        if use not in self._ports or parse_integer(asked):
            self._ports[use] = parse_integer(asked) or self.hosts.ports(self.seats, count)
        return self._ports[use]

    def seating(self) -> dict[str, Any]:
        return {
            "shape": repr(self.shape),
            "seats": [[seat.host.name, list(seat.devices)] for seat in self.seats],
            "ports": self._ports,
            "next_port": max(seat.host.next_port for seat in self.seats),
        }

    def resume(self, seating: dict[str, Any]) -> None:
        """Take the seats and ports that an earlier plan gave, if they still suit."""
        if seating.get("shape") == repr(self.shape):
            self.seats = self.hosts.reseat(seating["seats"], seating["next_port"])
            self._ports = dict(seating["ports"]) if self.seats else {}

    def members(self) -> Iterator[Member]:
        shape = self.shape
        per_node = shape.ranks_per_node if shape.balancing is Balancing.EXTERNAL else 1
        num_ranks, num_devices = (
            shape.ranks_per_node // per_node,
            shape.devices_per_node // per_node,
        )
        for node, seat in enumerate(self.seats):
            leads_rank = node % shape.nodes_per_rank == 0
            for position in range(per_node):
                first = node // shape.nodes_per_rank * shape.ranks_per_node + position
                suffix = f"-rank{first}" if per_node > 1 else f"-node{node}" * (shape.num_nodes > 1)
                yield Member(
                    name=self.name + suffix,
                    node_index=node,
                    position=position,
                    host=seat.host.name,
                    devices=seat.devices[position * num_devices :][:num_devices],
                    ranks=range(first, first + num_ranks * leads_rank),
                    serves_http=node == 0 or shape.balancing is not Balancing.INTERNAL,
                )


@dataclass
class Wiring:
    """What one concern adds to a process."""

    flags: dict[str, Any] = field(default_factory=dict)
    env: dict[str, Any] = field(default_factory=dict)
    ports: dict[str, int] = field(default_factory=dict)
    record: dict[str, Any] = field(default_factory=dict)
