"""The words between `srun`'s own options and a command, for each way of running an image."""

from collections.abc import Iterator, Sequence

from kvferry_deploy import containers
from kvferry_deploy.cluster import Mount
from kvferry_deploy.plan import ROUTER, STATE_FILE, Group, Plan, Process

_DOCKER_FLAGS = {"network_mode": "network", "ulimits": "ulimit", "devices": "device"}


def wrap(plan: Plan, group: Group, process: Process, folder: str, command: list[str]) -> list[str]:
    """`folder` holds the launcher, its instructions, and the router's state."""
    runtime = plan.cluster.slurm.runtime
    if runtime == "none":
        return command
    container = containers.container_of(plan)
    mounts = [Mount(folder, folder, group.role != ROUTER), *containers.mounts(plan, group)]
    if runtime == "pyxis":
        return [
            f"--container-image={_enroot_name(container.image)}",
            f"--container-mounts={','.join(map(_bind, mounts))}",
            "--container-writable",  # For the patches.
            "--no-container-entrypoint",
            "--no-container-mount-home",
            *command,
        ]
    if runtime == "apptainer":
        driver = {"cuda": ["--nv"], "rocm": ["--rocm"]}.get(container.accelerator or "", [])
        image = container.image if _is_file(container.image) else f"docker://{container.image}"
        binds = [f"--bind={_bind(mount)}" for mount in mounts]
        return ["apptainer", "exec", "--writable-tmpfs", *driver, *binds, image, *command]
    options = [*_docker_options(plan, group, process, mounts), f"--entrypoint={command[0]}"]
    return ["docker", "run", "--rm", "--interactive", *options, container.image, *command[1:]]


def _is_file(image: str) -> bool:
    return image.startswith(("/", "."))


def _enroot_name(image: str) -> str:
    """enroot sets a registry off with `#`."""
    first, slash, rest = image.partition("/")
    has_registry = slash and any(c in first for c in ".:") and "#" not in image
    return f"{first}#{rest}" if has_registry and not _is_file(image) else image


def _bind(mount: Mount) -> str:
    return f"{mount.source}:{mount.path}{':ro' * mount.read_only}"


def _docker_options(
    plan: Plan, group: Group, process: Process, mounts: Sequence[Mount]
) -> Iterator[str]:
    for key, value in containers.docker_settings(plan, group).items():
        flag = "--" + _DOCKER_FLAGS.get(key, key.replace("_", "-"))
        if isinstance(value, dict):
            yield from (f"{flag}={name}={limit}" for name, limit in value.items())
        elif isinstance(value, list):
            yield from (f"{flag}={item}" for item in value)
        else:
            yield flag if value is True else f"{flag}={value}"
    yield from (f"--volume={_bind(mount)}" for mount in mounts)
    variables = [*containers.passed_secrets(process), *[STATE_FILE] * (group.role == ROUTER)]
    yield from (f"--env={name}" for name in variables)
