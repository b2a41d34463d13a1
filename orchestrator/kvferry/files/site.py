"""The site file: where to serve."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from kvferry.files.schema import Count, Environment, Section, Whole, Words
from kvferry_deploy.cluster import Mount, Runtime, Target
from kvferry_router.settings import Seconds

_HOST = r"^[A-Za-z0-9:][A-Za-z0-9._:-]*$"
_MOUNT = re.compile(
    r"(?P<claim>pvc/)?(?P<source>[^:,\n]+)(:(?P<path>/[^:,\n]*))?(:(?P<mode>ro|rw))?"
)

Label = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$")]
Word = Annotated[str, Field(pattern=r"^[\w.,:+@/-]+$")]

# The targets that read each key. Every other key is for all of them.
KEY_TARGETS: dict[str, tuple[Target, ...]] = {
    "hosts": ("docker", "ray", "slurm"),
    "mounts": ("docker", "slurm", "kubernetes"),
    "ray_address": ("ray",),
    **dict.fromkeys(
        ("partition", "account", "time_limit", "gres", "spare_nodes", "container", "sbatch"),
        ("slurm",),
    ),
    **dict.fromkeys(
        ("namespace", "context", "resources", "annotations", "pod", "prometheus_namespace"),
        ("kubernetes",),
    ),
}


def parse_mount(text: str) -> Mount:
    found = _MOUNT.fullmatch(text)
    if not found or not (found["path"] if found["claim"] else found["source"].startswith("/")):
        raise ValueError("write /HOST/PATH[:/PATH][:ro] or pvc/NAME:/PATH[:ro], with no comma")
    path = found["path"] or found["source"]
    return Mount(found["source"], path, found["mode"] == "ro", bool(found["claim"]))


def _mounts(texts: list[str]) -> list[str]:
    for text in texts:
        parse_mount(text)
    return texts


def _each(pattern: str, fix: str) -> AfterValidator:
    def check(words: list[str]) -> list[str]:
        if not all(re.fullmatch(pattern, word) for word in words):
            raise ValueError(fix)
        return words

    return AfterValidator(check)


class Host(Section):
    name: str = Field(pattern=_HOST)
    address: str | None = Field(None, pattern=_HOST, description="How other hosts reach it.")
    docker_host: str | None = Field(None, description="Its DOCKER_HOST, if not ssh://NAME.")


def _named(value: object) -> object:
    return {"name": value} if isinstance(value, str) else value


class Site(Section):
    format: Literal[1] = Field(1, description="The version of this file format.")
    target: Target = "local"
    hosts: list[Annotated[Host, BeforeValidator(_named)]] = []
    devices: Count | None = Field(None, description="Devices per host, if not the hardware's.")
    engines_per_device: Count = Field(1, description="How many engines may share a device.")
    base_port: Annotated[Whole, Field(ge=1024, le=65000)] | None = Field(
        None, description="The first of the engines' ports on each host."
    )
    models: str | None = Field(None, description="A folder that holds models, each in a folder.")
    cache: str | None = Field(
        None,
        pattern=r"^/[^:,\n]*$",
        description="A folder on each host that keeps compiled kernels.",
    )
    interface: str | None = Field(None, description="The network interface between hosts.")
    rdma_devices: Words = Field([], description="The RDMA devices that carry caches and experts.")
    env: Environment = Field({}, description="Variables for every engine. null unsets one.")
    secrets: Annotated[
        Words, _each(r"[A-Za-z_]\w*", "list the variables' names, not their values")
    ] = Field([], description="Variables that engines get at launch, and that no file holds.")
    catalog: Words = Field([], description="Files or folders that extend the catalog.")
    python: str | None = Field(
        None, description="The engines' interpreter, on a host or in the image."
    )
    mounts: Annotated[Words, AfterValidator(_mounts)] = Field(
        [], description="For containers: /HOST/PATH[:/PATH][:ro], or pvc/NAME:/PATH[:ro]."
    )
    drain_timeout: Seconds = Field(300.0, description="How long a replica may take to drain.")

    ray_address: str = Field("auto", description="HOST:PORT, `auto`, or `local` for a new one.")

    partition: Word | None = None
    account: Word | None = None
    time_limit: Seconds | None = Field(None, description="Of the whole job, start-up included.")
    gres: Word | None = Field(
        None, description="For each node, if not gpu:N. `none` asks for none."
    )
    spare_nodes: Annotated[Whole, Field(ge=0, le=4096)] = Field(0, description="Room for `scale`.")
    container: Runtime | None = Field(None, description="What runs the image on Slurm.")
    sbatch: Annotated[
        Words,
        _each(r'--[a-z][a-z-]*(=[^"\\\n\r]*)?', 'write each as --name=value, without " or \\'),
    ] = Field([], description="Further options for sbatch.")

    namespace: Label | None = None
    context: str | None = Field(None, description="The kubectl context, if not the current one.")
    resources: dict[str, str] = Field({}, description="Of each engine: cpu, memory, rdma/ib.")
    annotations: dict[str, str] = Field({}, description="For the engines' pods.")
    pod: dict[str, JsonValue] = Field({}, description="Further fields of the engine pods' spec.")
    prometheus_namespace: Label | None = Field(
        None, description="Where Prometheus runs. Adds a PodMonitor, and lets it reach the engines."
    )
