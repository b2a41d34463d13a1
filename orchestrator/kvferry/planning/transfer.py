"""The transfer configuration, side channel and ports of each connector."""

from collections.abc import Callable
from typing import Any

from kvferry.flags.values import merged, parse_integer
from kvferry.planning.replica import Member, Replica, Wiring
from kvferry.setup.types import Setup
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


def _moriio(replica: Replica, member: Member, config: dict[str, Any], wiring: Wiring) -> None:
    options, num_workers = replica.pool.transfer_options, replica.shape.devices_per_node
    bases = {}
    for name in ("handshake_port", "notify_port"):  # Each worker listens at its own offset.
        bases[name] = replica.port(name, num_workers, asked=options.get(name))
        offsets = range(member.position * len(member.devices), num_workers)[: len(member.devices)]
        wiring.ports |= {f"{name} of worker {n}": bases[name] + n for n in offsets}
    own = {"host_ip": OWN_ADDRESS, "http_port": replica.port("http")}
    config["kv_connector_extra_config"] = options | bases | own
    nodes = range(len(replica.seats)) if len(replica.seats) > 1 else ()
    wiring.record["side_channel"] = {
        "host": OWN_ADDRESS,
        "port": bases["handshake_port"],
        "notify_port": bases["notify_port"],
        "hosts": [(Ref(Fact.NODE_ADDRESSES, plus=node),) for node in nodes],
    }


def lowest_kv_port(setup: Setup) -> int:
    """Ascend's transport picks ports of its own below this one."""
    return 20_000 + 1000 * (setup.hardware.devices or 0)


def _mooncake(replica: Replica, member: Member, config: dict[str, Any], wiring: Wiring) -> None:
    setup, pool = replica.setup, replica.pool
    spare = replica.port("kv_port", pool.devices_per_replica)
    base = parse_integer(config.get("kv_port")) or lowest_kv_port(setup) + spare % 10_000
    first = base + member.ranks.start * pool.devices_per_rank
    wiring.ports |= {f"kv_port of worker {n}": first + n for n in range(len(member.devices))}
    shapes = {role: {"dp_size": p.dp, "tp_size": p.tp} for role, p in setup.pools.items()}
    config |= {"kv_port": base, "kv_connector_extra_config": merged(pool.transfer_options, shapes)}


_CONNECTORS: dict[Connector, Callable[[Replica, Member, dict[str, Any], Wiring], None]] = {
    "kvferry": _nixl,
    "nixl": _nixl,
    "nixl-push": _nixl,
    "moriio": _moriio,
    "moriio-read": _moriio,
    "mooncake": _mooncake,
}
