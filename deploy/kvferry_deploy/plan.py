"""A deployment with every flag, port and timeout settled. A target only has to run it."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from kvferry_deploy import codec
from kvferry_deploy.cluster import Cluster
from kvferry_deploy.refs import Fact, Text

ROUTER = "router"
CONTROL_TOKEN = "KVFERRY_CONTROL_TOKEN"
API_KEY = "KVFERRY_API_KEY"
HOLD = "KVFERRY_HOLD"
STATE_FILE = "KVFERRY_STATE_FILE"
MAX_SLUG_CHARS = 32


def assumed_host(index: int) -> str:
    """The name of a host that the site leaves to the scheduler."""
    return f"node-{index}"


@dataclass(frozen=True)
class Admission:
    """How a process joins and leaves the router. The URLs and the record are opaque here."""

    name: Text
    record: Text
    register_url: Text  # PUT the record, again and again, for as long as the process lives.
    drain_url: Text  # POST, until the reply's `load` is 0.
    ready_url: Text  # GET: 200 once the process has done real work, and a `reason` until then.


@dataclass(frozen=True)
class Process:
    name: str
    host: str
    argv: tuple[Text, ...]
    env: dict[str, Text | None]  # None unsets an inherited variable.
    ports: dict[str, int]  # By what listens there.
    node_index: int = 0
    devices: tuple[int, ...] = ()  # Positions among the devices that the host was given.
    device_variable: str | None = None  # Where a scheduler or a shell lists those devices.
    secrets: tuple[str, ...] = ()  # Variables that the target supplies and the plan never holds.
    health_url: Text | None = None
    admissions: tuple[Admission, ...] = ()  # One for each HTTP endpoint.
    setup: tuple[tuple[Text, ...], ...] = ()  # Commands that must succeed first.
    start_after: tuple[Text, ...] = ()  # URLs on the same host that must answer 200 first.

    @property
    def http_ports(self) -> list[int]:
        return [port for use, port in self.ports.items() if use.startswith("HTTP")]

    @property
    def settled_facts(self) -> dict[Fact, str]:
        """What a reader of the plan may assume before any scheduler has spoken."""
        return {
            Fact.PYTHON: "python",
            Fact.NODE_INDEX: str(self.node_index),
            Fact.DEVICES: ",".join(map(str, self.devices)),
        }


@dataclass(frozen=True)
class Group:
    """Processes that live and die together: one replica, or the router. The first leads."""

    name: str
    role: str
    processes: tuple[Process, ...]
    generation: str = ""  # Replicas of two generations must never serve together.
    tether_port: int | None = None  # Where the leader's launcher waits for the others.
    seating: dict[str, Any] = field(default_factory=dict, compare=False)  # The planner's notes.

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(process.host for process in self.processes))


@dataclass(frozen=True)
class Launch:
    """All that the launcher of one process is told."""

    process: Process
    ready_urls: tuple[Text, ...] = ()
    replica_admissions: tuple[Admission, ...] = ()
    tether_port: int | None = None
    num_followers: int = 0  # Of the replica's leader.
    is_leader: bool = True
    start_timeout_s: float = 3600.0
    drain_timeout_s: float = 0.0


@dataclass(frozen=True)
class Container:
    """What an engine needs around it, on targets that run images."""

    image: str
    accelerator: str | None = None  # "cuda", "rocm" or "ascend"
    resource: str | None = None  # The device's name in Kubernetes.
    device_files: tuple[str, ...] = ()
    driver_mounts: tuple[str, ...] = ()  # Host paths, each mounted at the same path.
    privileged: bool = False


@dataclass(frozen=True)
class Gateway:
    listen_address: str
    url: Text
    ready_url: Text


@dataclass(frozen=True)
class Plan:
    name: str
    groups: tuple[Group, ...]
    gateway: Gateway
    ready_timeout_s: float
    stop_timeout_s: float
    container: Container | None = None
    addresses: dict[str, str] = field(default_factory=dict)  # Of the hosts that the site names.
    cluster: Cluster = field(default_factory=Cluster)
    drain_timeout_s: float = 0.0

    @property
    def slug(self) -> str:
        """The name as a DNS label. Two names never give the same one."""
        if re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", self.name) and (
            len(self.name) <= MAX_SLUG_CHARS
        ):
            return self.name
        stem = re.sub(r"[^a-z0-9]+", "-", self.name.lower()).lstrip("0123456789-") or "kvferry"
        return f"{stem[: MAX_SLUG_CHARS - 7].rstrip('-')}-{codec.digest(self.name)[:6]}"

    @property
    def processes(self) -> list[Process]:
        return [process for group in self.groups for process in group.processes]

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(process.host for process in self.processes))

    @property
    def engine_hosts(self) -> set[str]:
        return {host for group in self.groups if group.role != ROUTER for host in group.hosts}

    @property
    def router(self) -> Process:
        return next(group.processes[0] for group in self.groups if group.role == ROUTER)

    @property
    def is_held(self) -> bool:
        return HOLD in self.router.env

    def held(self) -> "Plan":
        """The same plan, with a router that serves only those who have the control token."""
        router = replace(self.router, env=self.router.env | {HOLD: ("true",)})
        groups = (replace(g, processes=(router,)) if g.role == ROUTER else g for g in self.groups)
        return replace(self, groups=tuple(groups))

    def launch(self, group: Group, process: Process) -> Launch:
        ready_urls = [admission.ready_url for admission in process.admissions]
        return Launch(
            process=process,
            ready_urls=(self.gateway.ready_url,) if group.role == ROUTER else tuple(ready_urls),
            replica_admissions=tuple(a for member in group.processes for a in member.admissions),
            tether_port=group.tether_port,
            num_followers=len(group.processes) - 1,
            is_leader=process.name == group.processes[0].name,
            start_timeout_s=self.ready_timeout_s,
            drain_timeout_s=self.drain_timeout_s,
        )

    def known_addresses(self, group: Group, process: Process) -> dict[Fact, str]:
        hosts = {
            Fact.OWN_ADDRESS: process.host,
            Fact.LEADER_ADDRESS: group.processes[0].host,
            Fact.ROUTER_ADDRESS: self.router.host,
        }
        known = {fact: self.addresses[h] for fact, h in hosts.items() if h in self.addresses}
        if all(node in self.addresses for node in group.hosts):
            known[Fact.NODE_ADDRESSES] = ",".join(self.addresses[node] for node in group.hosts)
        if self.gateway.listen_address not in ("0.0.0.0", "::"):
            known[Fact.ROUTER_ADDRESS] = self.gateway.listen_address
        return known | {Fact.REPLICA: group.name}
