"""The resolved setup, which the checks read and the planner compiles."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvferry.catalog.entries import Build, Hardware, Model, Platform
from kvferry.files.document import Document
from kvferry.files.image import Image
from kvferry.files.site import Site
from kvferry.files.topology import Topology
from kvferry.findings import Location
from kvferry.flags.values import Settings, parse_integer
from kvferry_engines import patches
from kvferry_router.record import Connector, Role


@dataclass(frozen=True)
class ServedModel:
    name: str  # What clients ask for.
    path: str  # What vLLM loads: a hub id or a folder.
    entry: Model | None
    config: dict[str, Any]  # Empty if neither the catalog nor a config.json on this machine says.
    family: str = ""
    weights_gb: float | None = None

    @property
    def slug(self) -> str:
        return re.sub(r"[^a-z0-9]+", "-", Path(self.name).name.lower()).strip("-") or "model"

    def count(self, key: str) -> int:
        """A size from the configuration, or 0."""
        value = self.config.get(key)
        return value if isinstance(value, int) else 0

    @property
    def is_mla(self) -> bool:
        return bool(self.count("kv_lora_rank")) or self.is_compressed

    @property
    def is_compressed(self) -> bool:
        return self.family in ("deepseek-v4", "deepseek-v41")

    @property
    def has_indexer(self) -> bool:
        return bool(self.count("index_topk")) or self.family in ("glm-dsa", "deepseek-v32")

    @property
    def is_dense(self) -> bool:
        """Known to have no experts."""
        return bool(self.config) and not self.family and not any("expert" in k for k in self.config)


@dataclass(frozen=True)
class Pool:
    role: Role
    replicas: int
    flags: Settings
    env: Settings
    location: Location
    cold_start_s: float = 0.0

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

    @property
    def shape(self) -> str:
        sizes = {"TP": self.tp, "PP": self.pp, "DP": self.dp, "DCP": self.dcp}
        words = [f"{name}{size}" for name, size in sizes.items() if size > 1] + ["EP"] * self.ep
        return "/".join(words) or "TP1"

    @property
    def speculation(self) -> dict[str, Any]:
        """`speculative-config`, with the three short flags that stand for its keys."""
        short = {
            "method": self.flags.get("spec-method"),
            "model": self.flags.get("spec-model"),
            "num_speculative_tokens": self.flags.integer("spec-tokens"),
        }
        given = {key: value for key, value in short.items() if value is not None}
        return self.flags.section("speculative-config") | given

    @property
    def num_drafts(self) -> int:
        return parse_integer(self.speculation.get("num_speculative_tokens")) or 0

    @property
    def drafter(self) -> str | None:
        """The speculative method, if it loads layers that have a cache of their own."""
        method = str(self.speculation.get("method") or "draft_model")
        if not self.speculation or method in ("ngram", "ngram_gpu", "suffix"):
            return None
        return "mtp" if method.endswith("mtp") else method

    @property
    def attention_backend(self) -> str:
        named = self.flags.section("attention-config").get("backend")
        return str(self.flags.get("attention-backend") or named or "").upper()

    @property
    def transfer_options(self) -> dict[str, Any]:
        options = self.flags.section("kv-transfer-config").get("kv_connector_extra_config")
        return options if isinstance(options, dict) else {}

    @property
    def traits(self) -> list[str]:
        """What presets and patches can be conditional on."""
        holds = {
            "ep": self.ep,
            "dp": self.dp > 1,
            "wide-ep": self.ep and self.dp > 1,
            "deepep": str(self.flags.get("all2all-backend")).startswith("deepep"),
            "dcp": self.dcp > 1,
            "speculative": bool(self.speculation),
            "tokenizer": not self.flags.get("skip-tokenizer-init"),
        }
        return [trait for trait, is_so in holds.items() if is_so]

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
    def image(self) -> Image | None:
        return self.topology.image or self.build.platforms[self.platform.name].image

    @property
    def image_name(self) -> str | None:
        """One that has to be built is named after its model, unless the topology names it."""
        if self.image is None or self.image.name:
            return self.image.name if self.image else None
        return f"kvferry-{self.model.slug}:{self.build.name}-{self.hardware.arch or 'any'}"

    @property
    def is_accelerated(self) -> bool:
        return self.platform.device_variable is not None

    def needed_patches(self, pool: Pool) -> list[str]:
        subject = (self.model.family, self.build.name, self.platform.name, self.connector)
        return [patch.id for patch in patches.select(*subject, pool.traits)]

    def patches(self, pool: Pool) -> list[str]:
        """The ids of the patches that the pool's engines will not start without."""
        words = {"auto": self.needed_patches(pool), "none": []}
        return list(dict.fromkeys(i for w in self.topology.patches for i in words.get(w, [w])))

    def at(self, *path: str) -> Location:
        return self.document.at(*path)

    @property
    def pairs(self) -> list[tuple[Pool, Pool]]:
        """Prefill and decode, or nothing for an aggregated topology."""
        return [(self.pools["prefill"], self.pools["decode"])] if self.connector else []

    def at_either(self, *names: str) -> Location:
        """The line that sets the first of these flags, in either pool."""
        pools = list(self.pools.values())
        for name in names:
            if lines := list(filter(None, (pool.flags.set_by_user(name) for pool in pools))):
                return max(lines)
        return pools[-1].location

    def site_at(self, *path: str) -> Location:
        return self.site_document.at(*path) if self.site_document else self.at("hardware")
