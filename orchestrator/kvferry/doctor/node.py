"""A node's devices, drivers, limits and NICs, as /dev and /sys tell them."""

import csv
import os
import re
import resource
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvferry.doctor.results import Result
from kvferry_deploy import network
from kvferry_deploy.programs import Command
from kvferry_deploy.status import DeployError

MIN_SHARED_BYTES = 1 << 30  # vLLM's queues between workers take some hundreds of MiB.
BUSY_SHARE = 0.1  # By default vLLM asks for about nine tenths of a device.
CAP_IPC_LOCK = 14
_CONTROL_FILES = {"cuda": "dev/nvidiactl", "rocm": "dev/kfd", "ascend": "dev/davinci_manager"}


@dataclass(frozen=True)
class Device:
    model: str
    used_share: float = 0.0


@dataclass(frozen=True)
class Node:
    root: Path = Path("/")

    def platform(self) -> str:
        return next((p for p, file in _CONTROL_FILES.items() if (self.root / file).exists()), "cpu")

    def devices(self, platform: str, num_needed: int) -> Iterator[Result]:
        if platform not in _CONTROL_FILES:
            yield Result("devices", "skipped", "the engines would run on the CPU")
            return
        fix = "install the driver, and in a container pass the devices in."
        try:
            driver, found = {"cuda": _nvidia, "rocm": _amd, "ascend": _ascend}[platform](self.root)
        except (DeployError, OSError) as error:
            yield Result("driver", "failure", f"no {platform} driver answers: {error}", fix)
            return
        yield Result("driver", "ok", f"{platform} {driver}")
        counts = Counter(device.model for device in found)
        detail = ", ".join(f"{count} x {model}" for model, count in counts.items()) or "none"
        if len(found) < num_needed:
            fix = "pass more devices in, or set `devices` in the site file."
            yield Result("devices", "failure", f"{detail}, and a node needs {num_needed}", fix)
        elif busy := [str(n) for n, device in enumerate(found) if device.used_share > BUSY_SHARE]:
            fix = "stop what holds their memory before you start engines there."
            yield Result("devices", "warning", f"{detail}; in use: {', '.join(busy)}", fix)
        else:
            yield Result("devices", "ok", detail)

    def shared_memory(self) -> Result:
        folder = self.root / "dev/shm"
        free_bytes = shutil.disk_usage(folder).free if folder.is_dir() else 0
        detail = f"{free_bytes / (1 << 30):.2f} GiB free in /dev/shm"
        if free_bytes >= MIN_SHARED_BYTES:
            return Result("shared memory", "ok", detail)
        fix = "vLLM's workers need 1 GiB. Free some, or run the container with --ipc=host."
        return Result("shared memory", "failure", detail, fix)

    def memlock(self) -> Result:
        limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        held = re.search(r"CapEff:\s*(\w+)", _read(self.root / "proc/self/status"))
        if limit == resource.RLIM_INFINITY or (held and int(held[1], 16) >> CAP_IPC_LOCK & 1):
            return Result("memlock", "ok", "unlimited")
        detail = f"limited to {limit >> 10} KiB"
        if not self._rdma_ports():
            return Result("memlock", "ok", f"{detail}, which matters only with RDMA")
        fix = "RDMA pins the whole cache. Run `ulimit -l unlimited`, or grant IPC_LOCK."
        return Result("memlock", "failure", detail, fix)

    def interface(self, name: str | None) -> Result:
        if name is None:
            return Result("interface", "skipped", "the site names no `interface`")
        try:
            return Result("interface", "ok", f"{name} has {network.interface_address(name)}")
        except DeployError as error:
            return Result("interface", "failure", str(error))

    def rdma(self, wanted: Sequence[str], spans_hosts: bool) -> Result:
        ports = self._rdma_ports()
        active = {p.parents[1].name: p for p in ports if "ACTIVE" in _read(p / "state")}
        if missing := [name for name in wanted if name.partition(":")[0] not in active]:
            fix = f"correct `rdma_devices`. Active here: {', '.join(active) or 'none'}."
            return Result("RDMA", "failure", f"no active port on {', '.join(missing)}", fix)
        if not active:
            fix = "caches between hosts would cross TCP. Check the NICs and their driver."
            detail = "no port is active" if ports else "no device"
            return Result(
                "RDMA", *(("warning", detail, fix) if spans_hosts else ("ok", detail, ""))
            )
        verbs = self.root.glob("dev/infiniband/uverbs*")
        if not any(os.access(file, os.R_OK | os.W_OK) for file in verbs):
            fix = "pass /dev/infiniband in, or ask for the cluster's RDMA resource."
            return Result("RDMA", "failure", "the ports are up, but cannot be opened", fix)
        links = (f"{n} ({_read(p / 'link_layer')}, {_read(p / 'rate')})" for n, p in active.items())
        return Result("RDMA", "ok", ", ".join(links))

    def _rdma_ports(self) -> list[Path]:
        return sorted(self.root.glob("sys/class/infiniband/*/ports/*"))


def _read(path: Path) -> str:
    return path.read_text().strip() if path.exists() else ""


def _nvidia(_: Path) -> tuple[str, list[Device]]:
    query = "--query-gpu=driver_version,name,memory.used,memory.total"
    printed = Command(["nvidia-smi", query, "--format=csv,noheader,nounits"]).run()
    rows = list(csv.reader(printed.splitlines(), skipinitialspace=True))
    devices = [
        Device(model, int(used) / int(total) if (used + total).isdecimal() else 0.0)
        for _, model, used, total in rows
    ]
    return rows[0][0] if rows else "", devices


def _amd(root: Path) -> tuple[str, list[Device]]:
    (root / _CONTROL_FILES["rocm"]).stat()
    devices = []
    for file in sorted(root.glob("sys/class/kfd/kfd/topology/nodes/*/properties")):
        # A CPU's version is 0, and a GPU that a container may not use cannot be read.
        text = file.read_text() if os.access(file, os.R_OK) else ""
        if found := re.search(r"gfx_target_version ([1-9]\d*)(\d\d)(\d\d)", text):
            devices.append(Device(f"gfx{found[1]}{int(found[2]):x}{int(found[3]):x}"))
    return _read(root / "sys/module/amdgpu/version") or "of the kernel", devices


def _ascend(root: Path) -> tuple[str, list[Device]]:
    info = (root / "usr/local/Ascend/driver/version.info").read_text()
    version = re.search(r"^Version=(.*)", info, re.MULTILINE)
    return version[1] if version else "", [Device("die") for _ in root.glob("dev/davinci[0-9]*")]
