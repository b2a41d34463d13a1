"""The transfer configuration, side channel and ports of each connector."""

from collections.abc import Callable
from typing import Any

from kvferry.planning.replica import Member, Replica, Wiring
from kvferry_deploy.refs import Fact, Ref, json_text
from kvferry_router.record import Connector

OWN_ADDRESS = (Ref(Fact.OWN_ADDRESS),)
NIXL_PORT = "VLLM_NIXL_SIDE_CHANNEL_PORT"
KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


def wire(replica: Replica, member: Member) -> Wiring:
    connector, wiring = replica.setup.connector, Wiring()
    if connector is None:
        return wiring
    # A new id at each start keeps a peer from using what it knew of the previous process.
    engine_id = (f"{replica.name}-", Ref(Fact.INCARNATION))
    config = replica.pool.flags.section("kv-transfer-config")
    config = config | {"kv_role": KV_ROLES[replica.pool.role], "engine_id": engine_id}
    _CONNECTORS[connector](replica, member, config, wiring)
    wiring.flags["kv-transfer-config"] = json_text(config)
    wiring.record["engine_id"] = engine_id
    return wiring


def _nixl(replica: Replica, member: Member, config: dict[str, Any], wiring: Wiring) -> None:
    base = replica.port("side channel", replica.pool.dp, asked=replica.pool.env.get(NIXL_PORT))
    wiring.env |= {"VLLM_NIXL_SIDE_CHANNEL_HOST": OWN_ADDRESS, NIXL_PORT: base}
    wiring.ports |= {f"side channel of rank {rank}": base + rank for rank in member.ranks}
    wiring.record["side_channel"] = {"host": OWN_ADDRESS, "port": base}


_CONNECTORS: dict[Connector, Callable[[Replica, Member, dict[str, Any], Wiring], None]] = {
    "kvferry": _nixl,
    "nixl": _nixl,
    "nixl-push": _nixl,
}
