"""Starts, inspects and stops a deployment on this machine."""

import contextlib
import fcntl
import os
import secrets
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path
from typing import IO, Self

import httpx
from pydantic import TypeAdapter

from kvferry_deploy import reaper
from kvferry_deploy.local import supervisor
from kvferry_deploy.local.ports import require_free_ports
from kvferry_deploy.local.store import RUN_MARK, ProcessRecord, Run, Store, state_root
from kvferry_deploy.plan import API_KEY, CONTROL_TOKEN, ROUTER, Plan
from kvferry_deploy.refs import resolve
from kvferry_deploy.status import DeployError, ProcessStatus, State, Status


class LocalDeployment:
    def __init__(self, name: str, root: Path | None = None) -> None:
        self.name = name
        self.store = Store((root or state_root()) / name)
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._http = httpx.Client(timeout=5, trust_env=False, verify=False)

    @classmethod
    def started_from(cls, source: Path) -> Self | None:
        """The running deployment of a topology file, whatever has become of the file since."""
        for folder in sorted(state_root().glob("*/")):
            with contextlib.suppress(DeployError):
                run = Store(folder).read()
                if run and run.source == str(source) and reaper.find(RUN_MARK, run.id):
                    return cls(folder.name)
        return None

    def start(self, plan: Plan, source: Path) -> None:
        """Launch. Everything stops when this process ends, unless it calls `detach` first."""
        self.store.create()
        with (self.store.folder / "lock").open("w") as lock:
            self._claim(lock)
            require_free_ports(plan)
            run = _new_run(plan, source)
            self.store.write(run)
            self.store.plan.write_bytes(TypeAdapter(Plan).dump_json(plan))
            for name in ("supervisor", *(process.name for process in plan.processes)):
                self._rotate_log(name)
            with self.store.log("supervisor").open("ab") as log:
                self._supervisor = subprocess.Popen(
                    [sys.executable, "-m", supervisor.__name__, str(self.store.folder)],
                    env=os.environ | self._issue_secrets(plan) | {RUN_MARK: run.id},
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    bufsize=0,
                    pass_fds=[lock.fileno()],  # It holds the lock for as long as it lives.
                    start_new_session=True,
                )

    def mark_ready(self) -> None:
        self._tell(supervisor.READY)

    def detach(self) -> None:
        self._tell(supervisor.DETACH)

    def is_running(self) -> bool:
        run = self.store.read()
        return run is not None and bool(reaper.find(RUN_MARK, run.id))

    def status(self) -> Status:
        run = self.store.read()
        if run is None:
            return Status(self.name, State.DOWN)
        alive = reaper.find(RUN_MARK, run.id)
        run = self.store.read() or run  # An exit is recorded before the last process goes.
        processes = tuple(self._process_status(run, p, alive) for p in run.processes)
        states = {process.state for process in processes}
        if not alive:
            state = State.FAILED if State.FAILED in states else State.DOWN
            return Status(self.name, state, processes=processes)
        if states == {State.READY}:
            state = State.READY
        elif run.was_ready:
            state = State.DEGRADED
        else:
            state = State.FAILED if State.FAILED in states else State.STARTING
        key = self.store.secret(API_KEY)
        return Status(self.name, state, run.url, str(key) if key.exists() else None, processes)

    def stop(self) -> bool:
        """End everything that this deployment started. Returns whether anything was running."""
        run = self.store.read()
        if run is None or not (alive := reaper.find(RUN_MARK, run.id)):
            return False
        if run.supervisor_pid is not None and run.supervisor_pid in alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(run.supervisor_pid, signal.SIGTERM)
            deadline = time.monotonic() + 2 * run.stop_timeout_s + 5
            while reaper.find(RUN_MARK, run.id) and time.monotonic() < deadline:
                time.sleep(reaper.POLL_S)
        if left := reaper.stop(RUN_MARK, run.id, grace_s=1):
            raise DeployError(f"processes {sorted(left)} do not end, even on SIGKILL.")
        return True

    def _claim(self, lock: IO[str]) -> None:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DeployError(
                f"a deployment named {self.name} is already running. Stop it with "
                f"`kvferry down {self.name}`, or give this one another `name`."
            ) from None
        self.stop()  # What a killed supervisor left behind.

    def _issue_secrets(self, plan: Plan) -> dict[str, str]:
        wanted = {name for process in plan.processes for name in process.secrets}
        issued = {}
        for name in (CONTROL_TOKEN, API_KEY):
            self.store.secret(name).unlink(missing_ok=True)
            if value := os.environ.get(name) or (name in wanted and secrets.token_urlsafe(32)):
                self.store.secret(name).touch(mode=0o600)
                self.store.secret(name).write_text(value)
                issued[name] = value
        return issued

    def _rotate_log(self, name: str) -> None:
        log = self.store.log(name)
        if log.exists():
            log.replace(log.with_suffix(".previous"))
        log.touch()

    def _tell(self, word: bytes) -> None:
        assert self._supervisor and self._supervisor.stdin
        with contextlib.suppress(BrokenPipeError):  # The next `status` shows what happened.
            self._supervisor.stdin.write(word)

    def _process_status(self, run: Run, process: ProcessRecord, alive: set[int]) -> ProcessStatus:
        if process.exit_code is not None:
            state, detail = State.FAILED, _describe_exit(process.exit_code)
        elif process.pid not in alive:
            state, detail = State.STARTING if alive and not process.pid else State.DOWN, ""
        else:
            reason = next(filter(None, map(self._why_not_ready, process.ready_urls)), "")
            waiting = State.DEGRADED if run.was_ready else State.STARTING
            state, detail = waiting if reason else State.READY, reason
        pid = process.pid if process.pid in alive else None
        log = str(self.store.log(process.name))
        return ProcessStatus(process.name, process.role, state, detail, pid, log)

    def _why_not_ready(self, url: str) -> str:
        token = self.store.secret(CONTROL_TOKEN).read_text()
        try:
            reply = self._http.get(url, headers={"Authorization": f"Bearer {token}"})
            return "" if reply.is_success else reply.json().get("reason") or "not ready"
        except (httpx.HTTPError, ValueError):
            return "the router does not answer"


def _new_run(plan: Plan, source: Path) -> Run:
    facts = plan.known_addresses(plan.groups[0], plan.groups[0].processes[0])
    records = []
    for group in plan.groups:
        for process in group.processes:
            urls = [admission.ready_url for admission in process.admissions]
            urls += [plan.gateway.ready_url] * (group.role == ROUTER)
            ready = [resolve(url, facts) for url in urls]
            records.append(ProcessRecord(name=process.name, role=group.role, ready_urls=ready))
    return Run(
        id=uuid.uuid4().hex,
        source=str(source),
        url=resolve(plan.gateway.url, facts),
        stop_timeout_s=plan.stop_timeout_s,
        processes=records,
    )


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"
