"""Turns the site's keys into what a target needs."""

import json
import math
import re
from pathlib import Path, PurePosixPath

from kvferry.files.site import Site, parse_mount
from kvferry.setup.types import Setup
from kvferry_deploy import codec
from kvferry_deploy.cluster import Cluster, Kubernetes, Mount, Runtime, Slurm
from kvferry_deploy.refs import Fact, Text, url

MIN_STOP_TIMEOUT_S, EXIT_S = 30.0, 5.0
DEFAULT_SERVICE_S = 4 * 3600.0  # What a Slurm job gets beyond its readiness budget.
# With another value of one of these, an engine's cache is of no use to the others.
CACHE_FLAGS = (
    "revision",
    "dtype",
    "kv-cache-dtype",
    "quantization",
    "hf-overrides",
    "block-size",
    "speculative-config",
)
_CACHE_FOLDERS = {"TRITON_CACHE_DIR": "triton", "VLLM_CACHE_ROOT": "vllm"}
_ROCM_CACHE_FOLDERS = {"COMGR_CACHE_DIR": "comgr", "AITER_JIT_DIR": "aiter"}


def site_of(setup: Setup) -> Site:
    return setup.site or Site()


def router_url(setup: Setup, path: str = "") -> Text:
    options = setup.topology.router
    return url(Fact.ROUTER_ADDRESS, options.port, path, "https" if options.tls_cert else "http")


def generation(setup: Setup) -> str:
    flags = [[pool.flags.get(flag) for flag in CACHE_FLAGS] for pool in setup.pools.values()]
    model = [setup.model.name, setup.model.path, setup.image_name, setup.connector]
    return codec.digest(json.dumps([model, flags], sort_keys=True, default=str))


def stop_timeout_s(setup: Setup) -> float:
    """The router gets all of its `shutdown_timeout` to finish its requests."""
    return max(MIN_STOP_TIMEOUT_S, setup.topology.router.shutdown_timeout + EXIT_S)


def time_to_stop_s(setup: Setup) -> int:
    """How long before its time limit a Slurm job is told to stop."""
    return math.ceil(stop_timeout_s(setup) + 2 * MIN_STOP_TIMEOUT_S)


def beside_topology(setup: Setup, path: Path) -> str:
    return str(setup.source.parent / path.expanduser())


def secrets_for(setup: Setup, is_router: bool) -> tuple[str, ...]:
    """The router's own variables go to it, and all others to the engines."""
    return tuple(n for n in site_of(setup).secrets if n.startswith("KVFERRY_") == is_router)


def cache_env(setup: Setup) -> dict[str, str]:
    """Kernels compiled for one image are wrong for another. Downloads are good for all."""
    if (cache := site_of(setup).cache) is None:
        return {}
    own = PurePosixPath(
        cache, re.sub(r"[^\w.-]+", "-", setup.image_name or setup.build.name).strip(".-")
    )
    folders = _CACHE_FOLDERS | (_ROCM_CACHE_FOLDERS if setup.platform.name == "rocm" else {})
    downloads = {"HF_HUB_CACHE": str(PurePosixPath(cache, "hub"))} if runs_images(setup) else {}
    return {variable: str(own / folder) for variable, folder in folders.items()} | downloads


def slurm_runtime(setup: Setup) -> Runtime:
    names_image = setup.is_accelerated and setup.topology.image is not None
    return site_of(setup).container or ("pyxis" if names_image else "none")


def runs_images(setup: Setup) -> bool:
    target = site_of(setup).target
    return target in ("docker", "kubernetes") or (
        target == "slurm" and slurm_runtime(setup) != "none"
    )


def cluster(setup: Setup) -> Cluster:
    site = site_of(setup)
    daemons = {
        h.name: h.docker_host or f"ssh://{h.name}"
        for h in site.hosts
        if h.docker_host or h.name != "localhost"
    }
    tls_files = (setup.topology.router.tls_cert, setup.topology.router.tls_key)
    return Cluster(
        target=site.target,
        hosts=tuple(host.name for host in site.hosts),
        python=site.python,
        interface=site.interface,
        has_rdma=bool(site.rdma_devices),
        mounts=tuple(_mounts(setup, site)) if runs_images(setup) else (),
        router_files=tuple(dict.fromkeys(beside_topology(setup, f) for f in tls_files if f)),
        docker_hosts=daemons if site.target == "docker" else {},
        ray_address=site.ray_address,
        ray_resource="NPU" if setup.platform.name == "ascend" else "GPU",
        slurm=_slurm(setup, site) if site.target == "slurm" else Slurm(),
        kubernetes=Kubernetes(
            site.namespace,
            site.context,
            site.resources,
            site.annotations,
            site.pod,
            site.prometheus_namespace,
        ),
    )


def _mounts(setup: Setup, site: Site) -> list[Mount]:
    """The site's, and then each folder that the plan names and none of those holds."""
    mounts = [parse_mount(text) for text in site.mounts]
    model = setup.model.path if setup.model.path.startswith("/") else None
    for folder, read_only in ((site.cache, False), (site.models, True), (model, True)):
        if folder and not any(PurePosixPath(folder).is_relative_to(m.path) for m in mounts):
            mounts.append(Mount(folder, folder, read_only))
    return mounts


def _slurm(setup: Setup, site: Site) -> Slurm:
    has_gpus = setup.platform.name in ("cuda", "rocm")
    gres = site.gres or (f"gpu:{setup.devices_per_node}" if has_gpus else "none")
    values = {
        "time": math.ceil((site.time_limit or setup.ready_timeout_s + DEFAULT_SERVICE_S) / 60),
        "partition": site.partition,
        "account": site.account,
        "gres": None if gres == "none" else gres,
    }
    values["signal"] = f"B:TERM@{time_to_stop_s(setup)}"
    options = [f"--{name}={value}" for name, value in values.items() if value]
    options += ["--exclusive", "--mem=0"] * setup.is_accelerated
    return Slurm((*options, *site.sbatch), slurm_runtime(setup), site.spare_nodes)
