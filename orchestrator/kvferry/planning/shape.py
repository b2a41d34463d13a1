"""How one replica of a pool lies on nodes."""

import math
from dataclasses import dataclass
from enum import Enum

from kvferry.setup.types import Pool


class Balancing(Enum):
    """vLLM's ways of putting HTTP servers in front of DP ranks, by the flag that asks for each."""

    INTERNAL = None  # One server, on the first node.
    HYBRID = "data-parallel-hybrid-lb"  # A server on each node.
    EXTERNAL = "data-parallel-external-lb"  # A process for each rank.
    MULTI_PORT = "data-parallel-multi-port-external-lb"  # A port for each rank.


@dataclass(frozen=True)
class Shape:
    num_nodes: int
    ranks_per_node: int
    nodes_per_rank: int
    devices_per_node: int
    balancing: Balancing


class DoesNotDivide(Exception):
    """The ranks cannot be laid evenly on the nodes."""


def shape_of(pool: Pool, node_devices: int | None) -> Shape:
    asked = (mode for mode in Balancing if mode.value and pool.flags.get(mode.value))
    balancing = next(asked, Balancing.INTERNAL) if pool.dp > 1 else Balancing.INTERNAL
    per_rank, node_devices = pool.devices_per_rank, node_devices or pool.devices_per_replica
    if per_rank > node_devices:
        if per_rank % node_devices:
            raise DoesNotDivide(f"a rank's {per_rank} devices do not fill nodes of {node_devices}")
        span = per_rank // node_devices
        return Shape(span * pool.dp, 1, span, node_devices, balancing)
    num_nodes = math.ceil(pool.dp / (node_devices // per_rank))
    if pool.dp % num_nodes:
        raise DoesNotDivide(f"{pool.dp} ranks do not divide evenly among {num_nodes} nodes")
    ranks = pool.dp // num_nodes
    return Shape(num_nodes, ranks, 1, ranks * per_rank, balancing)
