"""The resolved setup, which the checks read and the planner compiles."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvferry.catalog.entries import Build, Hardware, Model, Platform
from kvferry.files.document import Document
from kvferry.files.site import Site
from kvferry.files.topology import Topology
from kvferry.findings import Location
from kvferry.flags.values import Settings
from kvferry_router.record import Connector, Role


@dataclass(frozen=True)
class ServedModel:
    name: str  # What clients ask for.
    path: str  # What vLLM loads: a hub id or a folder.
    entry: Model | None
    config: dict[str, Any]  # Empty if neither the catalog nor a config.json on this machine says.


@dataclass(frozen=True)
class Pool:
    role: Role
    replicas: int
    flags: Settings
    env: Settings
    location: Location

    def size(self, name: str) -> int:
        return self.flags.integer(f"{name}-parallel-size") or 1

    @property
    def tp(self) -> int:
        return self.size("tensor")

    @property
    def dp(self) -> int:
        return self.size("data")

    @property
    def pp(self) -> int:
        return self.size("pipeline")

    @property
    def dcp(self) -> int:
        return self.size("decode-context")

    @property
    def ep(self) -> bool:
        return bool(self.flags.get("enable-expert-parallel"))

    @property
    def devices_per_rank(self) -> int:
        return self.tp * self.pp * self.size("prefill-context")

    @property
    def devices_per_replica(self) -> int:
        return self.devices_per_rank * self.dp

    def at(self, *names: str) -> Location:
        """The line that sets the first of these flags or variables, or else the pool's line."""
        lines = (self.flags.set_by_user(name) or self.env.set_by_user(name) for name in names)
        return next(filter(None, lines), self.location)


@dataclass(frozen=True)
class Setup:
    name: str
    source: Path
    topology: Topology
    document: Document
    site: Site | None  # None: as many nodes as the topology needs, on no target in particular.
    site_document: Document | None
    model: ServedModel
    hardware: Hardware
    platform: Platform
    build: Build
    connector: Connector | None
    pools: dict[Role, Pool]

    @property
    def is_local(self) -> bool:
        return self.site is not None and self.site.target == "local"

    @property
    def devices_per_node(self) -> int | None:
        return (self.site and self.site.devices) or self.hardware.devices

    @property
    def engines_per_device(self) -> int:
        return self.site.engines_per_device if self.site else 1

    @property
    def ready_timeout_s(self) -> float:
        return self.topology.ready_timeout or self.platform.ready_timeout

    @property
    def image(self) -> str | None:
        return self.topology.image or next((i for i in self.build.images if "*" not in i), None)

    def at(self, *path: str) -> Location:
        return self.document.at(*path)

    def site_at(self, *path: str) -> Location:
        return self.site_document.at(*path) if self.site_document else self.at("hardware")
