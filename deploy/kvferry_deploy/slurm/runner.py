"""Starts processes as steps of the job that the supervisor runs in."""

import os
import re
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from kvferry_deploy import carrier, network
from kvferry_deploy.plan import Group, Launch, Plan, assumed_host
from kvferry_deploy.programs import Command
from kvferry_deploy.refs import Facts
from kvferry_deploy.slurm import runtimes
from kvferry_deploy.store import Store
from kvferry_deploy.supervision.runner import Child, Runner


class SlurmRunner(Runner):
    def __init__(self, plan: Plan, store: Store, secrets: Mapping[str, str]) -> None:
        super().__init__(plan, store, secrets)
        listed = Command(["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]])
        nodes = listed.run().split()
        names = nodes if plan.cluster.hosts else map(assumed_host, range(len(nodes)))
        self._nodes = dict(zip(names, nodes, strict=True))
        self._carrier = str(store.specs / carrier.FILE_NAME)
        self.hosts = tuple(self._nodes)
        with ThreadPoolExecutor() as pool:
            found = pool.map(lambda host: self._address(plan, host), self.hosts)
            self._addresses = dict(zip(self.hosts, found, strict=True))

    def place(self, plan: Plan, group: Group) -> dict[str, str]:
        return self._addresses

    def spawn(self, plan: Plan, group: Group, launch: Launch, facts: Facts) -> Child:
        cluster, process = plan.cluster, launch.process
        is_bare = cluster.slurm.runtime == "none"
        python = cluster.python or (sys.executable if is_bare else cluster.image_python)
        command = [python, self._carrier, *self.prepare(launch, facts)]
        wrapped = runtimes.wrap(plan, group, process, str(self.store.specs), command)
        words = [*self._srun(process.host, process.name), *wrapped]
        child = self.child(words, launch)
        child.pid = None  # That is srun's. The log has the process's own.
        return child

    def _srun(self, host: str, name: str) -> list[str]:
        step = ["--overlap", "--nodes=1", "--ntasks=1", "--cpu-bind=none", "--export=ALL"]
        return ["srun", *step, f"--nodelist={self._nodes[host]}", f"--job-name={name}"]

    def _address(self, plan: Plan, host: str) -> str:
        if host in plan.addresses:
            return plan.addresses[host]
        if interface := plan.cluster.interface:
            ask = [sys.executable, self._carrier, network.__name__, interface]
            return Command([*self._srun(host, "address"), *ask]).run().strip()
        node = self._nodes[host]
        found = re.search(r"NodeAddr=(\S+)", Command(["scontrol", "show", "node", node]).run())
        return network.reachable_address(found[1] if found else node)
