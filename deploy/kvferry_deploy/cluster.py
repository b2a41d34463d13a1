"""What a plan needs to know of the place where it runs."""

from dataclasses import dataclass, field
from typing import Any, Literal

Target = Literal["local", "docker", "ray", "slurm", "kubernetes"]
Runtime = Literal["none", "pyxis", "apptainer", "docker"]


@dataclass(frozen=True)
class Mount:
    source: str  # A path on the host, or with `is_claim` a PersistentVolumeClaim.
    path: str
    read_only: bool = False
    is_claim: bool = False


@dataclass(frozen=True)
class Slurm:
    options: tuple[str, ...] = ()  # For sbatch, each as `--name=value`.
    runtime: Runtime = "none"
    spare_nodes: int = 0


@dataclass(frozen=True)
class Kubernetes:
    namespace: str | None = None
    context: str | None = None
    resources: dict[str, str] = field(default_factory=dict)  # Of an engine, besides its devices.
    annotations: dict[str, str] = field(default_factory=dict)
    pod: dict[str, Any] = field(default_factory=dict)  # Further fields of an engine pod's spec.
    prometheus_namespace: str | None = None


@dataclass(frozen=True)
class Cluster:
    target: Target = "local"
    hosts: tuple[str, ...] = ()  # The site's own names. Without them, the scheduler chooses.
    python: str | None = None  # The interpreter of the engines and the router.
    interface: str | None = None
    has_rdma: bool = False
    mounts: tuple[Mount, ...] = ()
    router_files: tuple[str, ...] = ()  # What the router reads from its host.
    docker_hosts: dict[str, str] = field(default_factory=dict)  # DOCKER_HOST, by host.
    ray_address: str = "auto"
    ray_resource: str = "GPU"
    slurm: Slurm = field(default_factory=Slurm)
    kubernetes: Kubernetes = field(default_factory=Kubernetes)

    @property
    def image_python(self) -> str:
        return self.python or "python3"
