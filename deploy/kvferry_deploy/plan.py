"""A deployment with every flag, port and timeout settled. A target only has to run it."""

from dataclasses import dataclass, field

from kvferry_deploy.refs import Fact, Text

ROUTER = "router"
CONTROL_TOKEN = "KVFERRY_CONTROL_TOKEN"
API_KEY = "KVFERRY_API_KEY"


@dataclass(frozen=True)
class Admission:
    """How a process joins and leaves the router. The URLs and the record are opaque here."""

    record: Text
    register_url: Text  # PUT the record, again and again, for as long as the process lives.
    drain_url: Text  # POST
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

    @property
    def processes(self) -> list[Process]:
        return [process for group in self.groups for process in group.processes]

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(process.host for process in self.processes))

    @property
    def router(self) -> Process:
        return next(group.processes[0] for group in self.groups if group.role == ROUTER)

    def known_addresses(self, group: Group, process: Process) -> dict[Fact, str]:
        hosts = {
            Fact.OWN_ADDRESS: process.host,
            Fact.LEADER_ADDRESS: group.processes[0].host,
            Fact.ROUTER_ADDRESS: self.router.host,
        }
        known = {fact: self.addresses[h] for fact, h in hosts.items() if h in self.addresses}
        nodes = list(dict.fromkeys(member.host for member in group.processes))
        if all(node in self.addresses for node in nodes):
            known[Fact.NODE_ADDRESSES] = ",".join(self.addresses[node] for node in nodes)
        if self.gateway.listen_address not in ("0.0.0.0", "::"):
            known[Fact.ROUTER_ADDRESS] = self.gateway.listen_address
        return known
