"""A deployment's folder, which the commands and the supervisor share. Standard library only."""

import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from kvferry_deploy import codec
from kvferry_deploy.plan import API_KEY, CONTROL_TOKEN, Plan
from kvferry_deploy.status import DeployError, ProcessStatus

STATE_DIR = "KVFERRY_STATE_DIR"

T = TypeVar("T")


@dataclass(frozen=True)
class Origin:
    """What a deployment was made from. `scale` goes by this, whatever has become of the file."""

    source: str
    content: str
    site: str | None = None


@dataclass(frozen=True)
class Run:
    """How far a deployment has come. Where there is a supervisor, it writes this."""

    id: str = ""
    supervisor_pid: int | None = None
    url: str | None = None
    was_ready: bool = False
    reached: str = ""  # The digest of the last plan that was fully ready.
    hosts: tuple[str, ...] = ()  # If the scheduler will give no others.
    processes: tuple[ProcessStatus, ...] = ()


def state_root() -> Path:
    home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(os.environ.get(STATE_DIR) or Path(home, "kvferry")).absolute()


@dataclass(frozen=True)
class Store:
    folder: Path

    @property
    def specs(self) -> Path:
        return self.folder / "specs"

    @property
    def router_state(self) -> Path:
        return self.specs / "router-state.json"

    def log(self, process: str) -> Path:
        return self.folder / "logs" / f"{process}.log"

    def secret(self, variable: str) -> Path:
        return self.folder / "secrets" / variable

    def path(self, kind: type) -> Path:
        return self.folder / f"{kind.__name__.lower()}.json"

    def create(self) -> None:
        for folder in (self.folder, *(self.folder / f for f in ("specs", "logs", "secrets"))):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def rotate_log(self, process: str) -> None:
        log = self.log(process)
        if log.exists():
            log.replace(log.with_suffix(".previous"))
        log.touch()

    def read(self, kind: type[T]) -> T | None:
        try:
            return codec.loads(kind, self.path(kind).read_text())
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise DeployError(
                f"{self.path(kind)} is damaged, or from another kvferry ({error}). Use the version "
                "that started the deployment, or remove the folder if nothing is running."
            ) from error

    def write(self, value: Any) -> None:
        write_whole(self.path(type(value)), codec.dumps(value))

    def issue_secrets(
        self, plan: Plan, existing: Mapping[str, str] | None = None
    ) -> dict[str, str]:
        """The values of the plan's secrets. Only the router's two are made up, and kept."""
        given = {**os.environ, **(existing or {})}
        wanted = {name for process in plan.processes for name in process.secrets}
        if missing := sorted(n for n in wanted - {CONTROL_TOKEN, API_KEY} if not given.get(n)):
            raise DeployError(
                f"the site lists secrets that are not set. Export {', '.join(missing)}."
            )
        values = {name: given.get(name) or secrets.token_urlsafe(32) for name in wanted}
        values |= {API_KEY: given[API_KEY]} if given.get(API_KEY) else {}
        for name in (CONTROL_TOKEN, API_KEY):
            self.secret(name).unlink(missing_ok=True)
            if name in values:
                self.secret(name).touch(mode=0o600)
                self.secret(name).write_text(values[name])
        return values

    def kept_secrets(self) -> dict[str, str]:
        return {path.name: path.read_text() for path in self.secret("").glob("*")}


def write_whole(path: Path, text: str) -> None:
    """A reader sees the old text or the new, never a part."""
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
    draft.write_text(text)
    draft.replace(path)
