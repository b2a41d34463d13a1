"""The actor that holds one node of a replica. It is sent by value, so nodes need no kvferry."""

import shutil
import sys
import tempfile
from pathlib import Path

import ray

from kvferry_deploy import network
from kvferry_deploy.supervision.runner import Child

MAX_READ_BYTES = 1 << 20


class Node:
    def __init__(self, files: dict[str, str]) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="kvferry-node-"))
        for name, text in files.items():
            (self._folder / name).write_text(text)
        self._children: dict[str, Child] = {}
        self._offsets: dict[str, int] = {}

    def describe(self, interface: str | None, resource: str) -> tuple[str, str, list[str]]:
        """Its folder, its address, and the devices that Ray has given it."""
        address = (
            network.interface_address(interface) if interface else ray.util.get_node_ip_address()
        )
        devices = ray.get_runtime_context().get_accelerator_ids().get(resource, [])
        return str(self._folder), address, devices

    def spawn(
        self, name: str, spec: str, python: str | None, words: list[str], env: dict[str, str]
    ) -> int | None:
        (self._folder / f"{name}.json").write_text(spec)
        self._children[name] = Child([python or sys.executable, *words], self._log(name), env)
        return self._children[name].pid

    def poll(self, name: str) -> tuple[int | None, bytes]:
        """The exit code, once all of the output has been read, and the new output."""
        code = self._children[name].poll()
        with self._log(name).open("rb") as log:
            log.seek(self._offsets.get(name, 0))
            output = log.read(MAX_READ_BYTES)
            self._offsets[name] = log.tell()
        return code if len(output) < MAX_READ_BYTES else None, output

    def stop(self, name: str, grace_s: float) -> None:
        self._children[name].stop(grace_s)

    def clean(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _log(self, name: str) -> Path:
        return self._folder / f"{name}.log"
