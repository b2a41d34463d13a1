"""A local deployment's folder, which the commands and the supervisor share."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from kvferry_deploy.status import DeployError

RUN_MARK = "KVFERRY_RUN"


class ProcessRecord(BaseModel):
    name: str
    role: str
    ready_urls: list[str]
    pid: int | None = None
    exit_code: int | None = None  # Set only when it ended without being asked to.


class Run(BaseModel):
    format: Literal[1] = 1
    id: str
    source: str  # The topology file.
    url: str
    stop_timeout_s: float
    processes: list[ProcessRecord]
    supervisor_pid: int | None = None
    was_ready: bool = False


def state_root() -> Path:
    home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(os.environ.get("KVFERRY_STATE_DIR") or Path(home, "kvferry")).absolute()


@dataclass(frozen=True)
class Store:
    folder: Path

    @property
    def plan(self) -> Path:
        return self.folder / "plan.json"

    def spec(self, process: str) -> Path:
        return self.folder / "specs" / f"{process}.json"

    def log(self, process: str) -> Path:
        return self.folder / "logs" / f"{process}.log"

    def secret(self, variable: str) -> Path:
        return self.folder / "secrets" / variable

    def create(self) -> None:
        for folder in (self.folder, *(self.folder / f for f in ("specs", "logs", "secrets"))):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def read(self) -> Run | None:
        path = self.folder / "run.json"
        if not path.exists():
            return None
        try:
            return Run.model_validate(json.loads(path.read_bytes()))
        except (ValueError, ValidationError) as error:
            raise DeployError(
                f"{path} is damaged, or from a later kvferry. Use the version that started the "
                "deployment, or remove the file if nothing is running."
            ) from error

    def write(self, run: Run) -> None:
        draft = self.folder / "run.json.new"
        draft.write_text(run.model_dump_json(indent=2))
        draft.replace(self.folder / "run.json")
