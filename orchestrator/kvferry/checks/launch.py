"""Rules about the compiled plan: what its processes would fight over."""

from collections import defaultdict
from collections.abc import Iterator

from kvferry.checks.registry import Stage, rule
from kvferry.findings import Finding
from kvferry.planning.router import is_loopback
from kvferry.planning.transfer import NIXL_PORT
from kvferry.setup.types import Setup
from kvferry_deploy.plan import Plan

_PORT_SETTINGS = (NIXL_PORT, "port", "data-parallel-rpc-port", "master-port", "kv-transfer-config")


@rule("ports", Stage.PLAN)
def ports_are_distinct(setup: Setup, plan: Plan) -> Iterator[Finding]:
    """No two processes on a host listen on one port, counting the port of each DP rank."""
    owners: dict[tuple[str, int], str] = {}
    for group in plan.groups:
        pool = next((pool for pool in setup.pools.values() if pool.role == group.role), None)
        at = pool.at(*_PORT_SETTINGS) if pool else setup.at("router", "port")
        for process in group.processes:
            clashes = defaultdict(list)
            for port in process.ports.values():
                if (process.host, port) in owners:
                    clashes[owners[process.host, port]].append(str(port))
                owners[process.host, port] = process.name
            for other, ports in clashes.items():
                cause = f"{other} and {process.name} both need port {', '.join(ports)}"
                fix = "leave the ports unset, and each process gets its own."
                yield Finding(at, f"{cause} on {process.host}.", fix)
            if (highest := max(process.ports.values(), default=0)) > 65535:
                cause = f"{process.name} would need port {highest}, which does not exist."
                yield Finding(at, cause, "use a lower port, or a lower `base_port` in the site.")
                return


@rule("router-address", Stage.PLAN)
def router_is_reachable(setup: Setup, plan: Plan) -> Iterator[Finding]:
    """With engines on other hosts, the router does not listen on loopback alone."""
    if len(plan.hosts) > 1 and is_loopback(plan.gateway.listen_address):
        cause = f"the engines are on {len(plan.hosts)} hosts, and cannot reach a loopback address."
        yield Finding(setup.at("router", "host"), cause, "remove `router.host`.")


@rule("shared-device", Stage.PLAN)
def shares_fit(setup: Setup, plan: Plan) -> Iterator[Finding]:
    """Engines that share a device do not ask for more than all of its memory."""
    asked: dict[tuple[str, int], float] = defaultdict(float)
    flag = "gpu-memory-utilization"
    for pool in setup.pools.values():
        for process in (p for g in plan.groups if g.role == pool.role for p in g.processes):
            words = [word[0] for word in process.argv]
            share = float(str(words[words.index(f"--{flag}") + 1])) if f"--{flag}" in words else 0
            for device in process.devices:
                asked[process.host, device] += share
                if (total := asked[process.host, device]) > 1:
                    cause = f"the engines on device {device} ask for {total:.0%} of its memory."
                    yield Finding(pool.at(flag), cause, f"lower or remove `{flag}`.")
                    return
