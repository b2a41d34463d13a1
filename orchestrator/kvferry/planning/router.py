"""The router's process, and the settings that follow from the engines'."""

import ipaddress
import json
from pathlib import Path
from typing import Any

from kvferry.flags.values import parse_integer
from kvferry.memory.budget import batch_tokens
from kvferry.planning import site
from kvferry.setup.types import Setup
from kvferry_deploy.plan import API_KEY, CONTROL_TOKEN, ROUTER, Process
from kvferry_deploy.refs import Fact, Ref, Text

LOOPBACK = "127.0.0.1"
WARM_UP_CHUNKS = 3  # A first, a middle and a last chunk compile different kernels.
ANSWER_ROOM_TOKENS = 8
LIBRARIES = (
    "fastapi",
    "httptools",
    "httpx",
    "msgspec",
    "prometheus-client",
    "pydantic",
    "pydantic-settings",
    "pyzmq",
    "uvicorn",
    "uvloop",
    "xxhash",
)
GRPC_LIBRARIES = ("grpcio", "grpcio-health-checking", "grpcio-reflection", "protobuf")


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def listen_address(setup: Setup, spans_hosts: bool) -> str:
    options = setup.topology.router
    if "host" in options.model_fields_set:
        return options.host
    on_cluster = spans_hosts or (setup.site is not None and not setup.is_local)
    return "0.0.0.0" if on_cluster else LOOPBACK


def ports(setup: Setup) -> dict[str, int]:
    options = setup.topology.router
    wanted = {"HTTP": options.port, "gRPC": options.grpc_port, "discovery": options.discovery_port}
    return {use: port for use, port in wanted.items() if port}


def process(setup: Setup, host: str, address: str) -> Process:
    options = setup.topology.router
    values = _from_engines(setup)
    values |= options.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    values |= {key: site.beside_topology(setup, v) for key, v in options if isinstance(v, Path)}
    values |= {"host": address, "port": options.port}
    needs_key = options.auth != "none" and not is_loopback(address)
    return Process(
        name=ROUTER,
        host=host,
        argv=_module("kvferry_router"),
        env={
            f"KVFERRY_{key.upper()}": (value if isinstance(value, str) else json.dumps(value),)
            for key, value in sorted(values.items())
        },
        ports=ports(setup),
        secrets=(CONTROL_TOKEN, *[API_KEY] * needs_key, *site.secrets_for(setup, is_router=True)),
        health_url=site.router_url(setup, "/health"),
        setup=_installing(setup),
    )


def _from_engines(setup: Setup) -> dict[str, Any]:
    first = setup.pools.get("prefill") or setup.pools["aggregated"]
    values: dict[str, Any] = {}
    if lease_s := parse_integer(first.transfer_options.get("kv_lease_duration")):
        values["lease"] = lease_s
    if setup.is_accelerated:
        limits = [pool.flags.integer("max-model-len") or 0 for pool in setup.pools.values()]
        limits.append(setup.model.count("max_position_embeddings"))
        fitting = (limit - ANSWER_ROOM_TOKENS for limit in limits if limit > ANSWER_ROOM_TOKENS)
        values["warm_up_tokens"] = min([WARM_UP_CHUNKS * batch_tokens(setup, first), *fitting])
    return values


def _installing(setup: Setup) -> tuple[tuple[Text, ...], ...]:
    """Where the router runs from a carried copy of kvferry, it may lack a library."""
    if site.site_of(setup).target in ("local", "ray"):
        return ()
    further = GRPC_LIBRARIES if setup.topology.router.grpc_port else ()
    return (_module("kvferry_deploy.requirements", *LIBRARIES, *further),)


def _module(*words: str) -> tuple[Text, ...]:
    return ((Ref(Fact.PYTHON),), ("-m",), *((word,) for word in words))
