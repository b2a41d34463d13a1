"""The kinds of catalog entry."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from pydantic import Field, JsonValue, PrivateAttr

from kvferry.files.document import Document, KeyPath
from kvferry.files.image import ImageOrName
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

    @property
    def other_names(self) -> list[str]:
        return [self._name.rpartition("/")[2], *self.aliases]


class Platform(Entry):
    build: str  # When the topology names neither a build nor an image.
    ready_timeout: Seconds
    module: str = "vllm.entrypoints.cli.main"
    device_variable: str | None = None  # None: no accelerator.
    interface_variables: Words = []  # Each gets the site's `interface`.
    rdma_variables: Words = []  # Each gets the site's `rdma_devices`.
    address_variables: Words = []  # Each gets the process's own address.
    resource: str | None = None
    device_files: Words = []  # One with {device} stands for each device of a node.
    driver_mounts: Words = []
    privileged: bool = False


class Hardware(Entry):
    platform: str
    devices: Count | None = None  # On a node; for Ascend, dies. None: as many as are asked for.
    dies_per_card: Count = 1
    memory_gib: float | None = None  # Of one device, as its driver reports it.
    arch: str = ""


class Variant(Section):
    """A build on one platform."""

    image: ImageOrName | None = None
    other_images: Words = []  # Patterns of further images that are this build.
    connectors: list[Connector] = []  # The first is the default.


class Build(Entry):
    vllm: Version
    platforms: dict[str, Variant]
    stock: bool = False  # An unchanged vLLM release.
    fixes: Words = []
    lacks: Words = []  # Fixes known to be absent. One in neither list is unknown.


class Model(Entry):
    family: str = ""
    config: dict[str, JsonValue] = {}  # Keys of the checkpoint's config.json.
    weights_gb: float | None = None  # The whole checkpoint.
    expert_bits: float | None = None  # For each weight of a routed expert, scales included.
    engram_gb: float = 0  # The part that can stay in host memory.
    platforms: Words = []  # If it loads only on these.
    archs: Words = []  # Patterns, if only these have kernels for its quantization.
    min_vllm: Version | None = None


Subject = Literal[
    "platform",
    "hardware",
    "arch",
    "build",
    "image",
    "model",
    "family",
    "connector",
    "role",
    "tp",
    "trait",
]


class Preset(EngineOptions):
    """Settings that apply wherever every condition has a pattern that matches."""

    when: dict[Subject, Words] = {}
    cold_start: Seconds | None = None  # How long a first start is known to take.
    _source: tuple[Document, KeyPath] = PrivateAttr()

    @property
    def source(self) -> tuple[Document, KeyPath]:
        return self._source

    def applies(self, facts: Mapping[Subject, list[str]]) -> bool:
        return all(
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
