"""A real Slurm and a real Ray, each of two nodes that share no loopback."""

import importlib.util
import json
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.deploy.rigs.network import INTERFACE, Host, network
from tests.deploy.rigs.programs import PATH, daemon, require, run, unavailable
from tests.support.cli import wait_for


@dataclass
class Cluster:
    site: dict
    env: dict = field(default_factory=dict)
    hosts: list[Host] = field(default_factory=list)  # Commands run on the first.
    names: list[str] = field(default_factory=list)  # The hosts, as a site names them.
    holdings: Callable[[], list] = list  # What the scheduler still holds for anyone.


@contextmanager
def _two_hosts():
    # Sockets go here, and pytest's own folders are too deep for their paths.
    with tempfile.TemporaryDirectory() as folder, network() as net, ExitStack() as stack:
        yield Path(folder), [net.add_host(), net.add_host()], stack


@contextmanager
def slurm():
    require("munged", "slurmctld", "slurmd", "sbatch")
    with _two_hosts() as (folder, hosts, stack):
        names, machine = ["a", "b"], socket.gethostname().partition(".")[0]
        (folder / "key").write_bytes(os.urandom(1024))
        (folder / "key").chmod(0o400)
        (folder / "slurm.conf").write_text(
            f"""
            ClusterName=test
            SlurmctldHost={machine}({hosts[0].address})
            SlurmUser=root
            AuthInfo=socket={folder}/munge
            StateSaveLocation={folder}/state
            SlurmctldPidFile={folder}/controller.pid
            SlurmdSpoolDir={folder}/%n
            SlurmdPidFile={folder}/%n.pid
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            MpiDefault=none
            MailProg=/bin/true
            SlurmdParameters=config_overrides
            SchedulerParameters=batch_sched_delay=0,sched_interval=1
            MessageTimeout=60
            ReturnToService=2
            NodeName=a NodeHostname={machine} NodeAddr={hosts[0].address} Port=6818 CPUs=2
            NodeName=b NodeHostname={machine} NodeAddr={hosts[1].address} Port=6819 CPUs=2
            PartitionName=main Nodes=a,b Default=YES State=UP
            """
        )
        # slurmd would look for cgroups, which it does not use and a namespace's /sys lacks.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": PATH}

        def start(*words):
            stack.enter_context(daemon(words, folder / "daemons.log", env))

        def ask(*words):
            return run(*hosts[0].prefix, *words, "--noheader", env=env).stdout.splitlines()

        files = {"key-file": "key", "socket": "munge", "pid-file": "m.pid", "seed-file": "seed"}
        start("munged", "-F", "-f", *(f"--{flag}={folder / f}" for flag, f in files.items()))
        wait_for((folder / "munge").exists)
        start(*hosts[0].prefix, "slurmctld", "-D")
        for host, name in zip(hosts, names, strict=True):
            start(*host.prefix, "slurmd", "-D", "-N", name)
        wait_for(lambda: ask("sinfo", "--Node", "--format=%t") == ["idle", "idle"])
        site = {"target": "slurm", "interface": INTERFACE}
        yield Cluster(site, env, hosts, names, lambda: ask("squeue"))


def offline_ray(folder):
    """Variables with which Ray calls nobody but its own nodes."""
    # Unless it finds this file, a head asks cloud metadata servers where it runs.
    (folder / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    return {
        "HOME": str(folder),
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or it looks up its route to a public server.
        "RAY_TMPDIR": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "none",  # It would report that reporting is off.
        "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(100 << 20),
    }


_JOIN = """
from ray._private import ray_constants
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True  # For this command alone.
main()
"""
_PLACEMENTS = """
import json, sys, ray
ray.init(sys.argv[1], logging_level="ERROR")
print(json.dumps([p["name"] for p in ray.util.placement_group_table().values()
                  if p["state"] != "REMOVED"]))
"""


@contextmanager
def ray():
    if importlib.util.find_spec("ray") is None:
        unavailable("needs the `ray` extra")
    with _two_hosts() as (folder, hosts, _):
        env, address = offline_ray(folder), f"{hosts[0].address}:6379"
        head = ["-m", "ray.scripts.scripts", "start", "--head", "--include-dashboard=false"]
        worker = ["-c", _JOIN, "start", f"--address={address}"]
        for host, words in zip(hosts, (head, worker), strict=True):
            node = [f"--node-ip-address={host.address}", "--num-cpus=1", '--resources={"NPU": 4}']
            run(*host.prefix, sys.executable, *words, *node, env=env)

        def placements():
            asked = run(*hosts[0].prefix, sys.executable, "-c", _PLACEMENTS, address, env=env)
            return json.loads(asked.stdout.splitlines()[-1])

        site = {"target": "ray", "ray_address": address, "interface": INTERFACE}
        yield Cluster(site, env, hosts, [host.address for host in hosts], placements)
