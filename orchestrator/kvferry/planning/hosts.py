"""Gives each replica its hosts, devices and ports."""

from collections import Counter
from dataclasses import dataclass, field

from kvferry.planning import router
from kvferry.planning.shape import Shape
from kvferry.setup.types import Setup
from kvferry_deploy.plan import assumed_host

LOCAL_HOST = "localhost"
# Ports then stay below 20000, from where Ascend's transport picks its own.
FIRST_PORT, PORTS_PER_DEPLOYMENT = 10_000, 100
RAY_FIRST_PORT = 7_000  # Ray's workers take theirs from 10002 to 19999.


class OutOfHosts(Exception):
    """The site's hosts cannot hold another replica."""


@dataclass
class Host:
    name: str
    next_port: int
    engines_on: Counter[int] = field(default_factory=Counter)  # By device.


@dataclass(frozen=True)
class Seat:
    """One node of a replica."""

    host: Host
    devices: tuple[int, ...]


class Hosts:
    def __init__(self, setup: Setup) -> None:
        self._num_devices, self._limit = setup.devices_per_node, setup.engines_per_device
        self._router_ports = sorted(router.ports(setup).values())
        # Deployments whose routers have different ports then get different engine ports too.
        offset = setup.topology.router.port % 100 * PORTS_PER_DEPLOYMENT
        self._target = setup.site and setup.site.target
        first_port = (
            RAY_FIRST_PORT + offset % 1000 if self._target == "ray" else FIRST_PORT + offset
        )
        self._base_port = (setup.site and setup.site.base_port) or first_port
        # These schedulers place each replica themselves, so its hosts are only stand-ins.
        self.are_per_replica = self._target in ("ray", "kubernetes")
        named = setup.site.hosts if setup.site and self._target != "kubernetes" else []
        self.addresses = {host.name: host.address for host in named if host.address}
        names = [host.name for host in named]
        if setup.is_local:
            names, self.addresses = [LOCAL_HOST], {LOCAL_HOST: router.LOOPBACK}
        self._is_fixed = bool(names)
        self._open = [Host(name, self._base_port) for name in names]
        self._all = {host.name: host for host in self._open}
        self._num_added = 0

    def seat(self, shape: Shape) -> list[Seat]:
        """Named hosts are filled evenly. Where there are as many as needed, as few are used."""
        needed = shape.devices_per_node
        hosts = [host for host in self._open if self._has_room(host, needed)]
        if self._is_fixed:
            hosts.sort(key=lambda host: host.engines_on.total())
        while len(hosts) < shape.num_nodes:
            if self._is_fixed:
                raise OutOfHosts
            while assumed_host(self._num_added) in self._all:
                self._num_added += 1
            hosts.append(self._add(assumed_host(self._num_added)))
        seats = [Seat(host, self._take(host, needed)) for host in hosts[: shape.num_nodes]]
        self._open = [host for host in self._open if self._has_room(host, 1)]
        return seats

    def reseat(self, seats: list[tuple[str, list[int]]], next_port: int) -> list[Seat]:
        """The seats of a running replica, or none if the site no longer has its hosts."""
        if self._is_fixed and any(name not in self._all for name, _ in seats):
            return []
        kept = [
            Seat(self._all.get(name) or self._add(name), tuple(devices)) for name, devices in seats
        ]
        for seat in kept:
            seat.host.engines_on.update(seat.devices)
            seat.host.next_port = max(seat.host.next_port, next_port)
        return kept

    def ports(self, seats: list[Seat], count: int = 1) -> int:
        """The first of `count` consecutive ports that are free on all of these hosts."""
        # Ray may put any two replicas on one node.
        rivals = self._all.values() if self._target == "ray" else (seat.host for seat in seats)
        first = max(host.next_port for host in rivals)
        for taken in self._router_ports:
            if first <= taken < first + count:
                first = taken + 1
        for seat in seats:
            seat.host.next_port = first + count
        return first

    def _add(self, name: str) -> Host:
        self._all[name] = Host(name, self._base_port)
        if not self.are_per_replica:
            self._open.append(self._all[name])
        return self._all[name]

    def _has_room(self, host: Host, needed: int) -> bool:
        if self._num_devices is None:
            return True
        return sum(host.engines_on[d] < self._limit for d in range(self._num_devices)) >= needed

    def _take(self, host: Host, needed: int) -> tuple[int, ...]:
        used = max(host.engines_on, default=-1) + 1
        devices = range(self._num_devices) if self._num_devices else range(used, used + needed)
        taken = tuple(sorted(sorted(devices, key=lambda d: host.engines_on[d])[:needed]))
        host.engines_on.update(taken)
        return taken
