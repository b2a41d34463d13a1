"""The topology file: what to serve."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, JsonValue

from kvferry.files.image import ImageOrName
from kvferry.files.schema import Count, Environment, Section, Words
from kvferry.gate.options import GateKey
from kvferry.sweep.options import SweepOptions
from kvferry_router.record import Connector, Role
from kvferry_router.settings import RouterOptions, Seconds

ROLES: tuple[Role, ...] = ("prefill", "decode", "aggregated")
MAX_NAME_CHARS = 40
NAME_PATTERN = re.compile(rf"[A-Za-z0-9][A-Za-z0-9._-]{{0,{MAX_NAME_CHARS - 1}}}")


def default_name(path: Path) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", path.stem).strip("._-")[:MAX_NAME_CHARS] or "kvferry"


def _name(name: str) -> str:
    if not NAME_PATTERN.fullmatch(name):
        raise ValueError(f"use up to {MAX_NAME_CHARS} letters, digits, dots, `_` and `-`")
    return name


class EngineOptions(Section):
    engine: dict[str, JsonValue] = Field({}, description="vLLM's flags, without the dashes.")
    env: Environment = Field({}, description="Variables for the engines. null unsets one.")
    args: Words = Field([], description="vLLM's flags, as on its command line.")


class PoolSpec(EngineOptions):
    replicas: Count = Field(
        1, description="Independent engines, each on as many nodes as it needs."
    )
    tp: Count | None = Field(None, description="Tensor-parallel size.")
    dp: Count | None = Field(None, description="Data-parallel ranks in each replica.")
    pp: Count | None = Field(None, description="Pipeline stages.")
    dcp: Count | None = Field(None, description="Decode-context-parallel size.")
    ep: bool | None = Field(None, description="Spread the experts over the replica's devices.")


class Topology(EngineOptions):
    format: Literal[1] = Field(1, description="The version of this file format.")
    name: Annotated[str, AfterValidator(_name)] | None = Field(
        None, description="The deployment's name. By default, the file's."
    )
    model: str = Field(min_length=1, description="A catalog name, a hub id or a folder.")
    hardware: str = Field(description="A catalog name. `cpu` and `sim` need no accelerator.")
    image: ImageOrName | None = Field(
        None, description="The engines' image, on targets that run images."
    )
    build: str | None = Field(None, description="The engine build, if the image does not say.")
    connector: Connector | None = Field(None, description="What moves the KV cache.")
    patches: Words = Field(["auto"], description="`auto`, `none` or the ids of engine patches.")
    ready_timeout: Seconds | None = Field(None, description="How long start-up may take.")
    # Not `PoolSpec | None`: a bare `prefill:` means a pool with every default.
    prefill: PoolSpec = PoolSpec()
    decode: PoolSpec = PoolSpec()
    aggregated: PoolSpec = PoolSpec()
    router: RouterOptions = RouterOptions()
    gate: GateKey | None = Field(None, description="What `up` must pass before it takes clients.")
    sweep: SweepOptions = Field(default_factory=SweepOptions)

    @property
    def pools(self) -> dict[Role, PoolSpec]:
        return {role: getattr(self, role) for role in ROLES if role in self.model_fields_set}
