"""Submits, inspects and cancels a deployment's job. The job is found by its name."""

import contextlib
import sys
import time
from dataclasses import replace

from kvferry_deploy.programs import Command
from kvferry_deploy.slurm import script
from kvferry_deploy.status import SUPERVISOR, DeployError, ProcessStatus, State, Status
from kvferry_deploy.store import STATE_DIR, Origin, Run
from kvferry_deploy.supervision.deployment import SupervisedDeployment

CANCEL_WAIT_S = 120.0


class SlurmDeployment(SupervisedDeployment):
    poll_s = 1.0
    _job: list[str] | None = None  # Its id, its state and the reason, as last seen.

    def start(self, origin: Origin) -> None:
        self._record_start(origin, Run())
        self.store.rotate_log(SUPERVISOR)
        output = str(self.store.log(SUPERVISOR)).replace("%", "%%")
        env = self.store.issue_secrets(self.plan)
        env |= {STATE_DIR: str(self.store.folder.parent), script.PYTHON: sys.executable}
        Command(["sbatch", "--export=ALL", f"--output={output}"], env).run(
            script.batch_script(self.plan)
        )

    def is_running(self) -> bool:
        ours = ["--me", f"--name={script.job_name(self.plan)}", "--sort=i"]
        jobs = Command(["squeue", *ours, "--noheader", "--format=%i %T %r"]).run().splitlines()
        self._job = jobs[0].split(maxsplit=2) if jobs else None
        return self._job is not None

    def status(self) -> Status:
        status = super().status()
        if self._job is None or self._job[1] != "PENDING":
            return status
        detail = f"job {self._job[0]} is in Slurm's queue: {self._job[2]}"
        waiting = ProcessStatus(SUPERVISOR, SUPERVISOR, State.STARTING, detail)
        return replace(status, state=State.STARTING, url=None, processes=(waiting,), is_queued=True)

    def stop(self) -> bool:
        if not self.is_running():
            return False
        if self._job and self._job[1] == "RUNNING":  # The supervisor stops things in good order.
            with contextlib.suppress(DeployError):  # It may have ended just now.
                Command(["scancel", "--batch", "--signal=TERM", self._job[0]]).run()
            self._wait(self.patience_s)
        if self.is_running():
            Command(["scancel", "--me", f"--name={script.job_name(self.plan)}"]).run()
            self._wait(CANCEL_WAIT_S)
        if self._job:
            raise DeployError(
                f"job {self._job[0]} is cancelled, but Slurm shows it {self._job[1]}."
            )
        return True

    def _wait(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while self.is_running() and time.monotonic() < deadline:
            time.sleep(self.poll_s)
