"""Turns one member of a replica into a process."""

import math
from collections.abc import Iterator
from typing import Any

from kvferry.flags.values import command_line
from kvferry.memory.budget import SHARED_UTILIZATION, batch_tokens
from kvferry.planning import rendezvous, site, transfer
from kvferry.planning.replica import Member, Replica, Wiring
from kvferry.planning.shape import Balancing
from kvferry_deploy.plan import Admission, Process
from kvferry_deploy.refs import Fact, Ref, Text, json_text, url


def engine_process(replica: Replica, member: Member) -> Process:
    setup, pool = replica.setup, replica.pool
    endpoints = list(_endpoints(replica, member))
    wirings = [
        _http(member, endpoints),
        rendezvous.wire(replica, member),
        transfer.wire(replica, member),
    ]
    flags = _default_flags(replica, member) | pool.flags.values()
    env = _default_env(replica) | pool.env.values()
    ports: dict[str, int] = {}
    record = _record(replica)
    for wiring in wirings:
        flags |= wiring.flags
        env |= wiring.env
        ports |= wiring.ports
        record |= wiring.record
    variable = setup.platform.device_variable
    if variable:
        env[variable] = (Ref(Fact.DEVICES),)
    command = [(Ref(Fact.PYTHON),), "-m", setup.platform.module, "serve", setup.model.path]
    return Process(
        name=member.name,
        host=member.host,
        argv=tuple(map(_text, [*command, *command_line(flags)])),
        env={name: None if value is None else _text(value) for name, value in env.items()},
        ports=ports,
        node_index=member.node_index,
        devices=member.devices if variable else (),
        device_variable=variable,
        health_url=url(Fact.OWN_ADDRESS, endpoints[0][1], "/health") if endpoints else None,
        secrets=site.secrets_for(setup, is_router=False),
        setup=tuple(_patching(replica)),
        admissions=tuple(_admission(replica, record, *endpoint) for endpoint in endpoints),
    )


def _text(value: Any) -> Text:
    return value if isinstance(value, tuple) else (str(value),)


def _patching(replica: Replica) -> Iterator[tuple[Text, ...]]:
    if ids := replica.setup.patches(replica.pool):
        words = [(Ref(Fact.PYTHON),), "-m", "kvferry_engines.patches", "apply", "--require", *ids]
        yield tuple(map(_text, words))


def _endpoints(replica: Replica, member: Member) -> Iterator[tuple[str, int, dict[str, Any]]]:
    """The name, the port and the DP ranks of each HTTP server in the process."""
    if not member.serves_http:
        return
    shape, total = replica.shape, replica.pool.dp
    per_rank = shape.balancing in (Balancing.EXTERNAL, Balancing.MULTI_PORT)
    num_ports = shape.ranks_per_node if per_rank else 1
    port = replica.port("http", num_ports, asked=replica.pool.flags.get("port")) + member.position
    first = rendezvous.first_rank(replica, member)
    if shape.balancing is Balancing.INTERNAL:
        yield member.name, port, {"first": 0, "count": total, "total": total}
    elif shape.balancing is not Balancing.MULTI_PORT:
        yield member.name, port, {"first": first, "count": len(member.ranks), "total": total}
    else:
        for index, rank in enumerate(member.ranks):
            ranks = {"first": Ref(first.fact, first.times, index), "count": 1, "total": total}
            yield f"{replica.name}-rank{rank}", port + index, ranks


def _http(member: Member, endpoints: list[tuple[str, int, dict[str, Any]]]) -> Wiring:
    if not member.serves_http:
        return Wiring(flags={"port": None})
    ports = {f"HTTP of {name}": port for name, port, _ in endpoints}
    return Wiring({"host": transfer.OWN_ADDRESS, "port": endpoints[0][1]}, ports=ports)


def _default_flags(replica: Replica, member: Member) -> dict[str, Any]:
    setup = replica.setup
    flags: dict[str, Any] = {"served-model-name": setup.model.name}
    engines_on = replica.seats[member.node_index].host.engines_on
    if (sharers := max(engines_on[device] for device in member.devices)) > 1:
        flags["gpu-memory-utilization"] = math.floor(100 * SHARED_UTILIZATION / sharers) / 100
    return flags


def _default_env(replica: Replica) -> dict[str, Any]:
    setup, platform = replica.setup, replica.setup.platform
    env: dict[str, Any] = {"VLLM_ENGINE_READY_TIMEOUT_S": math.ceil(setup.ready_timeout_s)}
    env |= dict.fromkeys(["VLLM_HOST_IP", *platform.address_variables], transfer.OWN_ADDRESS)
    if setup.site and (interface := setup.site.interface or ("lo" if setup.is_local else None)):
        env |= dict.fromkeys(platform.interface_variables, interface)
    if setup.site and setup.site.rdma_devices:
        env |= dict.fromkeys(platform.rdma_variables, ",".join(setup.site.rdma_devices))
    return env | site.cache_env(setup)


def _record(replica: Replica) -> dict[str, Any]:
    setup, pool = replica.setup, replica.pool
    is_rust = pool.env.get("VLLM_USE_RUST_FRONTEND") == "1"
    return {
        "role": pool.role,
        "incarnation": (Ref(Fact.INCARNATION),),
        "tp": pool.tp,
        "pp": pool.pp,
        "max_batched_tokens": batch_tokens(setup, pool),
        "dialect": {
            "connector": setup.connector,
            "vllm": setup.build.vllm,
            "frontend": "rust" if is_rust else "python",
        },
    }


def _admission(
    replica: Replica, record: dict[str, Any], name: str, port: int, ranks: dict[str, Any]
) -> Admission:
    own = (Ref(Fact.REPLICA), name.removeprefix(replica.name))
    control = (*site.router_url(replica.setup, "/control/engines/"), *own)
    return Admission(
        name=own,
        record=json_text(record | {"url": url(Fact.OWN_ADDRESS, port), "ranks": ranks}),
        register_url=control,
        drain_url=(*control, "/drain"),
        ready_url=(*control, "/ready"),
    )
