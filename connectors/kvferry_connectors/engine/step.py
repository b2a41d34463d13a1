"""What passes between the connector's halves: the scheduler's and each worker's."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
)

from kvferry_connectors.loader import Order
from kvferry_connectors.seal import Seal


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    rank_info: bytes  # A RankInfo in msgpack.


@dataclass
class Step(KVConnectorMetadata):
    # For prefill:
    seals: list[Seal] = field(default_factory=list)
    ended_leases: dict[str, Seal] = field(default_factory=dict)
    # For decode:
    orders: list[Order] = field(default_factory=list)
    rejected: dict[str, str] = field(default_factory=dict)  # Why each of these loads must fail.
    cancelled: list[str] = field(default_factory=list)
    idle: bool = False  # No tokens are scheduled, so the workers have time to wait for a load.
