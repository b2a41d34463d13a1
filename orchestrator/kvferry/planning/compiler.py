"""Compiles a setup that has passed its checks."""

from dataclasses import replace

from kvferry.findings import Finding, InvalidInput
from kvferry.planning import router, site
from kvferry.planning.engine import engine_process
from kvferry.planning.hosts import Hosts, OutOfHosts
from kvferry.planning.replica import Replica
from kvferry.planning.shape import shape_of
from kvferry.setup.types import Pool, Setup
from kvferry_deploy.plan import ROUTER, Container, Gateway, Group, Plan
from kvferry_deploy.refs import Text


def compile_plan(setup: Setup, running: Plan | None = None) -> Plan:
    """A replica of the `running` plan that still has the same shape keeps its seats and ports."""
    hosts = Hosts(setup)
    replicas = _seat_replicas(setup, hosts, running.groups if running else ())
    groups = _staggered(replicas, [_group(replica) for replica in replicas])
    spans_hosts = len({process.host for group in groups for process in group.processes}) > 1
    address = router.listen_address(setup, spans_hosts)
    host = running.router.host if running else groups[0].processes[0].host
    gateway = router.process(setup, ROUTER if hosts.are_per_replica else host, address)
    return Plan(
        name=setup.name,
        groups=(Group(ROUTER, ROUTER, (gateway,), setup.image_name or ""), *groups),
        gateway=Gateway(address, site.router_url(setup), site.router_url(setup, "/ready")),
        ready_timeout_s=setup.ready_timeout_s,
        stop_timeout_s=site.stop_timeout_s(setup),
        container=_container(setup),
        addresses=hosts.addresses,
        cluster=site.cluster(setup),
        drain_timeout_s=site.site_of(setup).drain_timeout,
    )


def _seat_replicas(setup: Setup, hosts: Hosts, running: tuple[Group, ...]) -> list[Replica]:
    seatings = {group.name: group.seating for group in running}
    replicas = [
        Replica(
            f"{pool.role}-{index}", setup, pool, shape_of(pool, setup.devices_per_node), [], hosts
        )
        for pool in setup.pools.values()
        for index in range(pool.replicas)
    ]
    for replica in replicas:
        replica.resume(seatings.get(replica.name, {}))
    for replica in replicas:
        try:
            replica.seats = replica.seats or hosts.seat(replica.shape)
        except OutOfHosts:
            raise InvalidInput(_too_few_devices(setup, replica.pool, replica.name)) from None
    return replicas


def _too_few_devices(setup: Setup, pool: Pool, name: str) -> Finding:
    assert setup.site is not None
    needed = sum(p.replicas * p.devices_per_replica for p in setup.pools.values())
    num_hosts = 1 if setup.is_local else len(setup.site.hosts)
    supply = "this machine has" if setup.is_local else f"each of the {num_hosts} hosts has"
    return Finding(
        pool.location,
        f"{name} finds no room for its {pool.devices_per_replica} devices: the "
        f"topology needs {needed} in all, and {supply} {setup.devices_per_node}.",
        "use smaller pools, or a site file with more `hosts` or `devices`. For a small model, "
        "`engines_per_device` lets engines share.",
        rule="R1",
    )


def _group(replica: Replica) -> Group:
    processes = tuple(engine_process(replica, member) for member in replica.members())
    tether_port = None
    if len(processes) > 1 and site.site_of(replica.setup).target in ("docker", "kubernetes"):
        tether_port = processes[0].ports["launcher"] = replica.port("launcher")
    generation = site.generation(replica.setup)
    return Group(
        replica.name, replica.pool.role, processes, generation, tether_port, replica.seating()
    )


def _staggered(replicas: list[Replica], groups: list[Group]) -> list[Group]:
    """Engines on one device start in turn, unless each has been told the size of its cache.

    vLLM sizes the cache by watching free memory, and would take a neighbour's for its own.
    """
    if all("kv-cache-memory-bytes" in replica.pool.flags for replica in replicas):
        return groups
    latest: dict[tuple[str, int], Text] = {}
    staggered = []
    for group in groups:
        processes = []
        for process in group.processes:
            seats = [(process.host, device) for device in process.devices]
            earlier = tuple(dict.fromkeys(latest[seat] for seat in seats if seat in latest))
            processes.append(replace(process, start_after=earlier))
            if process.health_url:
                latest |= dict.fromkeys(seats, process.health_url)
        staggered.append(replace(group, processes=tuple(processes)))
    return staggered


def _container(setup: Setup) -> Container | None:
    platform = setup.platform
    if setup.image_name is None:
        return None
    devices = range(setup.devices_per_node or 1)
    files = (file.replace("{device}", str(n)) for file in platform.device_files for n in devices)
    return Container(
        image=setup.image_name,
        accelerator=platform.name if setup.is_accelerated else None,
        resource=platform.resource,
        device_files=tuple(dict.fromkeys(files)),
        driver_mounts=tuple(platform.driver_mounts),
        privileged=platform.privileged,
    )
