"""Runs a plan's processes on this machine until it is told to stop or loses its owner.

Standard input is a pipe from `kvferry up`. If that closes before the word to detach, `up` was
killed, and everything stops. Each launcher watches a pipe from here in the same way.
"""

import os
import select
import signal
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from kvferry_deploy import launcher, reaper
from kvferry_deploy.local.store import ProcessRecord, Run, Store
from kvferry_deploy.plan import ROUTER, Group, Plan
from kvferry_deploy.refs import Fact

READY, DETACH = b"r", b"d"
POLL_S = 0.1


@dataclass
class Child:
    group: Group
    record: ProcessRecord
    mark: str
    handle: subprocess.Popen[bytes]


class Supervisor:
    def __init__(self, store: Store, plan: Plan, run: Run) -> None:
        self.store, self.plan, self.run = store, plan, run
        self.children: list[Child] = []
        self.stopping = threading.Event()
        self.attached = True

    def serve(self) -> None:
        self.run.supervisor_pid = os.getpid()
        try:
            for group in self.plan.groups:
                self._start(group)
            self.store.write(self.run)
            while not self.stopping.is_set():
                self._listen()
                self._notice_exits()
        finally:
            # The router goes first, and finishes its open requests while the engines still run.
            self._stop([child for child in self.children if child.group.role == ROUTER])
            self._stop(self.children)

    def _start(self, group: Group) -> None:
        incarnation = {Fact.INCARNATION: uuid.uuid4().hex[:8]}
        for process in group.processes:
            spec, mark = self.store.spec(process.name), uuid.uuid4().hex
            spec.write_text(launcher.spec_json(process))
            facts = self.plan.known_addresses(group, process) | incarnation
            with self.store.log(process.name).open("ab") as log:
                handle = subprocess.Popen(
                    [sys.executable, *launcher.command(spec, facts, lifeline=True)],
                    env=os.environ | {launcher.MARK: mark},
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            record = next(r for r in self.run.processes if r.name == process.name)
            record.pid = handle.pid
            self.children.append(Child(group, record, mark, handle))

    def _listen(self) -> None:
        if not select.select([0] if self.attached else [], [], [], POLL_S)[0]:
            return
        word = os.read(0, 1)
        if word == READY:
            self.run.was_ready = True
            self.store.write(self.run)
        elif word == DETACH:
            self.attached = False
        else:
            self.stopping.set()

    def _notice_exits(self) -> None:
        dead = next((child for child in self.children if child.handle.poll() is not None), None)
        if dead is None or self.stopping.is_set():
            return
        dead.record.exit_code = dead.handle.returncode
        self.store.write(self.run)
        self._stop([child for child in self.children if child.group is dead.group])
        roles_left = {child.group.role for child in self.children}
        if not self.run.was_ready or dead.group.role not in roles_left:
            self.stopping.set()

    def _stop(self, children: list[Child]) -> None:
        # An engine that is still starting has no requests to finish, and may ignore SIGTERM.
        grace_s = self.plan.stop_timeout_s if self.run.was_ready else 1.0

        def stop(child: Child) -> None:
            reaper.stop(launcher.MARK, child.mark, grace_s)
            child.handle.poll()

        with ThreadPoolExecutor(max(len(children), 1)) as pool:
            list(pool.map(stop, children))
        self.children = [child for child in self.children if child not in children]


def main() -> None:
    store = Store(Path(sys.argv[1]))
    run = store.read()
    assert run is not None
    supervisor = Supervisor(store, TypeAdapter(Plan).validate_json(store.plan.read_bytes()), run)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: supervisor.stopping.set())
    supervisor.serve()


if __name__ == "__main__":
    main()
