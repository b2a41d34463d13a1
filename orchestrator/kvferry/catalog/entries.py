"""The kinds of catalog entry."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from pydantic import Field, JsonValue, PrivateAttr

from kvferry.files.document import Document, KeyPath
from kvferry.files.schema import Count, Section, Words
from kvferry.files.topology import EngineOptions
from kvferry_router.record import Connector
from kvferry_router.settings import Seconds

Version = Annotated[str, Field(pattern=r"^\d+\.\d+")]


def release(version: str) -> tuple[int, ...]:
    """`0.23.0rc1` as (0, 23, 0)."""
    return (*map(int, re.findall(r"(?:^|\.)(\d+)", version)), 0)[:3]


class Entry(Section):
    aliases: Words = []
    _name: str = PrivateAttr("")

    @property
    def name(self) -> str:
        return self._name


class Platform(Entry):
    build: str  # When the topology names neither a build nor an image.
    ready_timeout: Seconds
    module: str = "vllm.entrypoints.cli.main"
    device_variable: str | None = None  # None: no accelerator.
    interface_variables: Words = []  # Each gets the site's `interface`.
    rdma_variables: Words = []  # Each gets the site's `rdma_devices`.
    address_variables: Words = []  # Each gets the process's own address.
    first_port: int = 10_000
    resource: str | None = None
    device_files: Words = []
    driver_mounts: Words = []
    privileged: bool = False


class Hardware(Entry):
    platform: str
    devices: Count | None = None  # On a node; for Ascend, dies. None: as many as are asked for.
    dies_per_card: Count = 1
    memory_gib: float | None = None  # Of one device, as its driver reports it.
    arch: str = ""


class Build(Entry):
    vllm: Version
    connectors: dict[str, list[Connector]]  # By platform. The first is the default.
    images: Words = []  # Patterns that name this build. The first plain one is the default.
    stock: bool = False  # An unchanged vLLM release.
    fixes: Words = []
    lacks: Words = []  # Fixes known to be absent. One in neither list is unknown.


class Model(Entry):
    family: str = ""
    config: dict[str, JsonValue] = {}  # Keys of the checkpoint's config.json.
    weights_gb: float | None = None
    min_vllm: Version | None = None


Subject = Literal[
    "platform", "hardware", "arch", "build", "model", "family", "connector", "role", "trait"
]


class Preset(EngineOptions):
    """Settings that apply wherever every condition has a pattern that matches."""

    when: dict[Subject, Words] = {}
    since_vllm: Version | None = None
    _source: tuple[Document, KeyPath] = PrivateAttr()

    @property
    def source(self) -> tuple[Document, KeyPath]:
        return self._source

    def applies(self, facts: Mapping[Subject, list[str]], vllm: str) -> bool:
        return release(vllm) >= release(self.since_vllm or "0.0") and all(
            any(fnmatchcase(value, pattern) for pattern in patterns for value in facts[subject])
            for subject, patterns in self.when.items()
        )


class Catalog(Section):
    format: Literal[1] = 1
    platforms: dict[str, Platform] = {}
    hardware: dict[str, Hardware] = {}
    builds: dict[str, Build] = {}
    models: dict[str, Model] = {}
    presets: list[Preset] = []
