"""Text with typed holes for what is known only when a process starts. Standard library only.

A hole is a value, never a marker inside a string, so nothing that a user writes can become one.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum


class Fact(StrEnum):
    OWN_ADDRESS = "own_address"
    LEADER_ADDRESS = "leader_address"  # Of the replica's first node.
    NODE_ADDRESSES = "node_addresses"  # Of all its nodes, in order, separated by commas.
    ROUTER_ADDRESS = "router_address"
    NODE_INDEX = "node_index"  # Within the replica.
    REPLICA = "replica"  # Its name, which on Kubernetes is the scheduler's choice.
    INCARNATION = "incarnation"  # New at each start of a replica.
    PYTHON = "python"  # The interpreter that runs the launcher.
    DEVICES = "devices"  # The process's devices, as the host numbers them.


@dataclass(frozen=True)
class Ref:
    fact: Fact
    times: int = 1
    plus: int = 0  # Added to a node index; or which one of the node addresses.
    in_url: bool = False

    def fill(self, value: str) -> str:
        if self.fact == Fact.NODE_INDEX:
            return str(int(value) * self.times + self.plus)
        if self.fact == Fact.NODE_ADDRESSES:
            value = value.split(",")[self.plus]
        return f"[{value}]" if self.in_url and ":" in value else value


Text = tuple[str | Ref, ...]
Facts = Mapping[Fact, str]


def resolve(text: Iterable[str | Ref], facts: Facts) -> str:
    """Fill the holes. One whose fact is not given reads `<fact>`, for people to look at."""

    def fill(ref: Ref) -> str:
        return ref.fill(facts[ref.fact]) if ref.fact in facts else f"<{ref.fact}>"

    return "".join(part if isinstance(part, str) else fill(part) for part in text)


def url(address: Fact, port: int, path: str = "", scheme: str = "http") -> Text:
    return (f"{scheme}://", Ref(address, in_url=True), f":{port}{path}")


def json_text(value: object) -> Text:
    """JSON in which a `Text` stands for a string and a bare `Ref` for a number."""
    return tuple(_json_parts(value))


def _json_parts(value: object) -> Iterator[str | Ref]:
    match value:
        case Ref():
            yield value
        case tuple():
            yield '"'
            yield from (json.dumps(p)[1:-1] if isinstance(p, str) else p for p in value)
            yield '"'
        case dict():
            yield "{"
            for index, (key, item) in enumerate(value.items()):
                yield f"{',' if index else ''}{json.dumps(key)}:"
                yield from _json_parts(item)
            yield "}"
        case list():
            yield "["
            for index, item in enumerate(value):
                yield "," if index else ""
                yield from _json_parts(item)
            yield "]"
        case _:
            yield json.dumps(value, separators=(",", ":"))
