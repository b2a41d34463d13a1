"""What surrounds a process that runs in an image. Standard library only."""

from typing import Any

from kvferry_deploy import carrier
from kvferry_deploy.cluster import Mount
from kvferry_deploy.plan import API_KEY, CONTROL_TOKEN, ROUTER, Container, Group, Plan, Process
from kvferry_deploy.status import DeployError

CODE_FOLDER, SPECS_FOLDER = "/kvferry/code", "/kvferry/specs"
CONTACT_PATH = "/tmp/kvferry-contact.json"
ROUTER_STATE_PATH = "/tmp/kvferry-router.json"  # A restarted container keeps its files.
RDMA_DEVICES = "/dev/infiniband"
MAX_FILES = 524288


def container_of(plan: Plan) -> Container:
    if plan.container is None:
        raise DeployError("this target runs images, and the build has none. Set `image`.")
    return plan.container


def in_image(plan: Plan, *words: str) -> list[str]:
    """The command that runs one of our modules in a container."""
    return [plan.cluster.image_python, f"{CODE_FOLDER}/{carrier.FILE_NAME}", *words]


def hook(plan: Plan, action: str) -> list[str]:
    return in_image(plan, "kvferry_deploy.control", action)


def secret_names(process: Process) -> list[str]:
    return list(dict.fromkeys([CONTROL_TOKEN, *process.secrets]))


def passed_secrets(process: Process) -> list[str]:
    """A key that is given counts even where the router would do without one."""
    return list(dict.fromkeys([*secret_names(process), *[API_KEY] * (process.name == ROUTER)]))


def mounts(plan: Plan, group: Group) -> list[Mount]:
    own = plan.cluster.router_files if group.role == ROUTER else container_of(plan).driver_mounts
    return [*(Mount(path, path, read_only=True) for path in own), *plan.cluster.mounts]


def docker_settings(plan: Plan, group: Group) -> dict[str, Any]:
    """In the words of a Compose file. Engines talk by the host's network and shared memory."""
    container = container_of(plan)
    limits = {"nofile": MAX_FILES}
    settings: dict[str, Any] = {"init": True, "network_mode": "host", "ulimits": limits}
    if group.role == ROUTER:
        return settings
    limits |= {"memlock": -1, "stack": 64 << 20}
    devices = dict.fromkeys([*container.device_files, *[RDMA_DEVICES] * plan.cluster.has_rdma])
    settings |= {"ipc": "host", "cap_add": ["IPC_LOCK"], "devices": list(devices)}
    if container.accelerator == "cuda":
        settings["gpus"] = "all"
    if container.accelerator == "rocm":
        settings |= {"group_add": ["video"], "security_opt": ["seccomp=unconfined"]}
        settings["cap_add"].append("SYS_PTRACE")
    settings["privileged"] = container.privileged
    return {key: value for key, value in settings.items() if value}
