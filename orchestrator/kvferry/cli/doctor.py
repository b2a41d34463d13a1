"""`kvferry doctor`."""

from dataclasses import asdict
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvferry.cli import common
from kvferry.cli.common import AsJson, SiteFile

if TYPE_CHECKING:
    from kvferry.doctor.transfer import Address, End
    from kvferry_deploy.plan import Plan

# Only these are worth passing on. The rest of an engine's variables concern vLLM.
_TRANSPORT_VARIABLES = ("UCX_", "NIXL_", "MORI_", "HSA_", "PYTORCH_", "RDMAV_", "IBV_")
_PLAIN_ENV = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}  # What a plan sets for NVIDIA.


class Connector(StrEnum):
    NIXL = "nixl"
    NIXL_PUSH = "nixl-push"
    MORIIO = "moriio"
    MORIIO_READ = "moriio-read"


def doctor(
    file: Annotated[
        str | None,
        typer.Argument(metavar="[FILE]", help="A topology: its needs, connector and variables."),
    ] = None,
    site: SiteFile = None,
    connector: Annotated[Connector | None, typer.Option(help="Without a topology.")] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Be the prefill end, and wait here.")
    ] = None,
    peer: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Be the decode end of that one.")
    ] = None,
    allow_tcp: Annotated[bool, typer.Option("--allow-tcp", help="TCP is intended.")] = False,
    size_mib: Annotated[int, typer.Option(min=1, max=16384, help="How much to move.")] = 256,
    timeout_s: Annotated[float, typer.Option(min=1, help="For the transfer.")] = 300,
    as_json: AsJson = False,
) -> None:
    """Inspect this node, and move a buffer the way the connector moves a KV cache."""
    from kvferry.doctor import transfer
    from kvferry.doctor.node import Node
    from kvferry.doctor.results import Result
    from kvferry.files.site import Site
    from kvferry.setup.loading import read_site

    ends = _ends(listen, peer)
    if file and connector:
        common.wrong_call("the topology names the connector. Leave out --connector.")
    node, route = Node(), None
    if file:
        setup, plan = common.require_plan(common.run_checks(file, site), as_json)
        place, platform = setup.site or Site(), setup.platform.name
        num_devices = max(
            len({d for p in g.processes if p.node_index == 0 for d in p.devices})
            for g in plan.groups
        )
        spans_hosts = len(plan.engine_hosts) > 1
        if setup.connector and platform != "sim":
            route = transfer.Route.of(setup, _engine_envs(plan))
    else:
        place, platform = read_site(site)[0] if site else Site(), node.platform()
        num_devices, spans_hosts = place.devices or 1, bool(ends)
        env = _PLAIN_ENV | place.env
        usual = Connector.MORIIO if platform == "rocm" else Connector.NIXL
        name = connector or ("mooncake" if platform == "ascend" else usual)
        route = transfer.Route(name, platform, envs={"prefill": env, "decode": env})
    results = [
        *node.devices(platform, num_devices),
        node.shared_memory(),
        node.memlock(),
        node.interface(place.interface),
        node.rdma(place.rdma_devices, spans_hosts),
    ]
    measured: dict[str, Any] = {}
    verdict = Result(transfer.SUBJECT, "skipped", "this topology moves no real cache")
    if route:
        typer.echo(f"Waiting for --peer {listen}" if listen else "Moving a buffer.", err=True)
        verdict, measured = transfer.examine(route, ends, size_mib << 20, allow_tcp, timeout_s)
    results.append(verdict)
    is_well = all(result.verdict != "failure" for result in results)
    if as_json:
        common.print_json({"ok": is_well, "results": [*map(asdict, results)], "transfer": measured})
    for result in () if as_json else results:
        typer.echo(f"{result.verdict:8} {result.subject}: {result.detail}")
        if result.fix:
            typer.echo(f"{'':8} fix: {result.fix}")
    raise typer.Exit(0 if is_well else 1)


def _ends(listen: str | None, peer: str | None) -> dict[End, Address]:
    if listen and peer:
        common.wrong_call("give --listen on the prefill node, and --peer on the decode node.")
    if not (text := listen or peer):
        return {}
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 1 << 16):
        common.wrong_call(f"{text} is not HOST:PORT.")
    return {"prefill" if listen else "decode": (host.strip("[]"), int(port))}


def _engine_envs(plan: Plan) -> dict[str, dict[str, str | None]]:
    from kvferry_deploy.refs import resolve

    return {
        group.role: {
            name: None if text is None else resolve(text, {})
            for name, text in group.processes[0].env.items()
            if name.startswith(_TRANSPORT_VARIABLES)
        }
        for group in plan.groups
    }
