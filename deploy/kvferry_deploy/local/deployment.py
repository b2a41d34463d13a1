"""A deployment whose supervisor is a process on this machine."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import time
import uuid

from kvferry_deploy import reaper
from kvferry_deploy.deployment import already_running
from kvferry_deploy.local.ports import require_free_ports
from kvferry_deploy.status import SUPERVISOR, DeployError
from kvferry_deploy.store import Origin, Run
from kvferry_deploy.supervision import supervisor
from kvferry_deploy.supervision.deployment import SupervisedDeployment
from kvferry_deploy.supervision.supervisor import RUN_MARK


class LocalDeployment(SupervisedDeployment):
    _supervisor: subprocess.Popen[bytes] | None = None

    def start(self, origin: Origin) -> None:
        """Everything stops when this process ends, unless it calls `detach` first."""
        self.store.create()
        with (self.store.folder / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise already_running(self.name) from None
            self.stop()  # What a killed supervisor left behind.
            self._check_machine()
            run = Run(uuid.uuid4().hex)
            self._record_start(origin, run)
            self.store.rotate_log(SUPERVISOR)
            with self.store.log(SUPERVISOR).open("ab") as log:
                self._supervisor = subprocess.Popen(
                    [sys.executable, "-m", supervisor.MODULE, str(self.store.folder), "--attached"],
                    env=self._environment() | {RUN_MARK: run.id},
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    bufsize=0,
                    pass_fds=[lock.fileno()],  # It holds the lock for as long as it lives.
                    start_new_session=True,
                )

    def detach(self) -> None:
        assert self._supervisor and self._supervisor.stdin
        with contextlib.suppress(BrokenPipeError):  # The next `status` shows what happened.
            self._supervisor.stdin.write(supervisor.DETACH)

    def is_running(self) -> bool:
        run = self.store.read(Run)
        return run is not None and bool(reaper.find(RUN_MARK, run.id))

    def stop(self) -> bool:
        run = self.store.read(Run)
        if run is None or not (alive := reaper.find(RUN_MARK, run.id)):
            return False
        if run.supervisor_pid is not None and run.supervisor_pid in alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(run.supervisor_pid, signal.SIGTERM)
            deadline = time.monotonic() + self.patience_s
            while (
                run.supervisor_pid in reaper.find(RUN_MARK, run.id) and time.monotonic() < deadline
            ):
                time.sleep(reaper.POLL_S)
        if left := reaper.stop(RUN_MARK, run.id, grace_s=1):
            raise DeployError(f"processes {sorted(left)} do not end, even on SIGKILL.")
        return True

    def _environment(self) -> dict[str, str]:
        return dict(os.environ)

    def _check_machine(self) -> None:
        require_free_ports(self.plan, self.plan.processes)
