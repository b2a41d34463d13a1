"""Runs the plan in a deployment's folder, and follows that file when it changes.

With --attached, standard input is a pipe from `kvferry up`. If that closes before the word to
detach, `up` was killed, and everything stops.
"""

import argparse
import contextlib
import importlib
import os
import select
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from kvferry_deploy import changes, codec, monitoring
from kvferry_deploy.companion import START_SLACK_S
from kvferry_deploy.plan import ROUTER, Plan
from kvferry_deploy.status import DeployError, State
from kvferry_deploy.store import Run, Store, write_whole
from kvferry_deploy.supervision.keeper import Keeper
from kvferry_deploy.supervision.runner import Runner

MODULE = "kvferry_deploy.supervision.supervisor"
RUN_MARK = "KVFERRY_RUN"
DETACH = b"d"
POLL_S = 0.1


class Supervisor:
    def __init__(self, store: Store, plan: Plan, runner: Runner, is_attached: bool) -> None:
        self.is_stopping = False
        self._store, self._plan, self._runner = store, plan, runner
        self._is_attached = is_attached
        self._plan_text = codec.dumps(plan)
        self._keepers: dict[str, Keeper] = {}
        self._logged: set[str] = set()
        self._run = Run(os.environ.get(RUN_MARK, ""), os.getpid(), hosts=runner.hosts)
        self._saved: Run | None = None

    def serve(self) -> bool:
        """Returns whether the deployment was ever ready."""
        deadline = time.monotonic() + self._plan.ready_timeout_s + START_SLACK_S
        try:
            while not self.is_stopping:
                self._take_step()
                self._save()
                has_failed = any(keeper.has_ended for keeper in self._keepers.values())
                if not self._run.was_ready and (has_failed or time.monotonic() > deadline):
                    print("stopping, since the deployment did not become ready", flush=True)
                    break
                self._listen()
                self._read_plan()
        finally:
            self._stop_all()
        return self._run.was_ready

    def _take_step(self) -> None:
        if self._run.was_ready:
            self._keepers = {name: k for name, k in self._keepers.items() if not k.has_ended}
        keepers = self._keepers.values()
        if any(keeper.is_ending for keeper in keepers):
            return
        unready = {keeper.group.name for keeper in keepers if not keeper.is_ready}
        step = changes.next_step([k.group for k in keepers], unready, self._plan.groups)
        if step is None:
            if not unready:
                self._run = replace(
                    self._run, was_ready=True, reached=codec.digest(self._plan_text)
                )
            return
        for group in step.stop:
            self._keepers[group.name].end(drain=True)
        for group in step.start:
            for process in group.processes:
                self._begin_log(process.name)
            keeper = Keeper(self._plan, group, self._runner, lambda: self._run.was_ready)
            self._keepers[group.name] = keeper

    def _begin_log(self, name: str) -> None:
        if name not in self._logged:
            self._store.rotate_log(name)
            self._logged.add(name)

    def _save(self) -> None:
        order = {group.name: index for index, group in enumerate(self._plan.groups)}
        keepers = sorted(self._keepers.values(), key=lambda k: order.get(k.group.name, len(order)))
        statuses = tuple(status for keeper in keepers for status in keeper.statuses.values())
        url = next(filter(None, (keeper.url for keeper in keepers)), None)
        self._run = replace(self._run, url=url, processes=statuses)
        if self._run != self._saved:
            placed = [
                (keeper.group, process, keeper.facts[process.name])
                for keeper in keepers
                for process in keeper.group.processes
                if process.name in keeper.facts
            ]
            targets = monitoring.scrape_targets(self._plan.name, placed)
            with contextlib.suppress(OSError):  # A full disk is no reason to stop serving.
                write_whole(self._store.folder / monitoring.TARGETS_FILE, targets)
                self._store.write(self._run)
                self._saved = self._run

    def _listen(self) -> None:
        if select.select([0] if self._is_attached else [], [], [], POLL_S)[0]:
            self._is_attached = False
            self.is_stopping |= os.read(0, 1) != DETACH

    def _read_plan(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # Nor is a folder that cannot be read.
            if (text := self._store.path(Plan).read_text()) != self._plan_text:
                self._plan, self._plan_text = codec.loads(Plan, text), text

    def _stop_all(self) -> None:
        # The router goes first, and finishes its open requests while the engines still run.
        everyone = list(self._keepers.values())
        for keepers in ([k for k in everyone if k.group.role == ROUTER], everyone):
            for keeper in keepers:
                keeper.end(drain=False)
            while not all(keeper.has_ended for keeper in keepers):
                time.sleep(POLL_S)
        for keeper in everyone:
            for name, status in keeper.statuses.items():
                if status.state is not State.FAILED:
                    keeper.statuses[name] = replace(status, state=State.DOWN, detail="")
        self._save()
        self._runner.close()


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--attached", action="store_true")
    args = parser.parse_args()
    store = Store(args.folder)
    store.create()
    store.router_state.unlink(missing_ok=True)  # It lists the engines of an earlier run.
    plan = store.read(Plan)
    assert plan is not None
    module = importlib.import_module(f"kvferry_deploy.{plan.cluster.target}.runner")
    kind: type[Runner] = getattr(module, f"{plan.cluster.target.title()}Runner")
    supervisor = Supervisor(
        store, plan, kind(plan, store, store.issue_secrets(plan)), args.attached
    )
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: setattr(supervisor, "is_stopping", True))
    return supervisor.serve()


if __name__ == "__main__":
    try:
        sys.exit(0 if main() else 1)
    except DeployError as error:
        sys.exit(f"error: {error}")
