"""Hosts as network namespaces on one bridge. They share no loopback, and have no way out."""

import ctypes
import os
import signal
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.deploy.rigs.programs import require, run, unavailable

INTERFACE = "eth0"
_CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    @property
    def prefix(self):
        """The words that run a command on this host."""
        return ["ip", "netns", "exec", self.namespace]

    @property
    def pids(self):
        return set(map(int, run("ip", "netns", "pids", self.namespace).stdout.split())) - {
            os.getpid()
        }

    @contextmanager
    def entered(self):
        """This thread, and every thread and process that it starts, is then on this host."""
        with Path("/proc/thread-self/ns/net").open() as home:
            with Path("/run/netns", self.namespace).open() as there:
                _enter(there)
            try:
                yield self
            finally:
                _enter(home)


def _enter(namespace):
    assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0


class Network:
    def __init__(self):
        self.switch = f"kvf{uuid.uuid4().hex[:8]}"
        self.hosts = []

    def add_host(self):
        number = len(self.hosts) + 1
        host = Host(f"{self.switch}-{number}", f"10.77.0.{number}")
        run("ip", "netns", "add", host.namespace)
        self.hosts.append(host)
        port = f"port{number}"
        for namespace, line in (
            (
                self.switch,
                f"link add {port} type veth peer name {INTERFACE} netns {host.namespace}",
            ),
            (self.switch, f"link set {port} master bridge0"),
            (self.switch, f"link set {port} up"),
            (host.namespace, f"address add {host.address}/24 dev {INTERFACE}"),
            (host.namespace, f"link set {INTERFACE} up"),
            (host.namespace, "link set lo up"),
        ):
            run("ip", "-n", namespace, *line.split())
        return host


@contextmanager
def network():
    require("ip")
    made = Network()
    if run("ip", "netns", "add", made.switch, check=False).returncode:
        unavailable("needs root, to make network namespaces")
    try:
        run("ip", "-n", made.switch, "link", "add", "bridge0", "type", "bridge")
        run("ip", "-n", made.switch, "link", "set", "bridge0", "up")
        yield made
    finally:
        for host in made.hosts:
            for pid in host.pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            run("ip", "netns", "delete", host.namespace)
        run("ip", "netns", "delete", made.switch)
