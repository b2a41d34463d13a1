"""What the supervisor needs of a target: places for a replica, and a way to start a launcher."""

import contextlib
import os
import subprocess
import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from kvferry_deploy import codec, launcher, reaper
from kvferry_deploy.companion import MARK
from kvferry_deploy.plan import ROUTER, STATE_FILE, Group, Launch, Plan
from kvferry_deploy.refs import Facts
from kvferry_deploy.store import Store

CHILD_MARK = "KVFERRY_CHILD"
STOP_SLACK_S = 5.0


class Launched(Protocol):
    pid: int | None  # On its own host, where that is known.

    def poll(self) -> int | None:
        """The exit code, once it has one."""

    def stop(self, grace_s: float) -> None:
        """Returns when nothing of it is left."""


class Child:
    """A launcher, or a program that passes its input on to one. It stops if we are killed."""

    def __init__(self, words: Sequence[str], log: Path, env: Mapping[str, str]) -> None:
        self._mark = uuid.uuid4().hex
        inherited = {name: value for name, value in os.environ.items() if name != MARK}
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                words,
                env={**inherited, **env, CHILD_MARK: self._mark},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                bufsize=0,
                start_new_session=True,
            )
        self.pid: int | None = self._process.pid

    def poll(self) -> int | None:
        return self._process.poll()

    def stop(self, grace_s: float) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as lifeline:
            lifeline.write(f"{grace_s}\n".encode())
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_s + STOP_SLACK_S)
        reaper.stop(CHILD_MARK, self._mark, min(grace_s, STOP_SLACK_S))
        self._process.poll()


class Runner(ABC):
    hosts: tuple[str, ...] = ()  # If the scheduler will give no others.

    def __init__(self, plan: Plan, store: Store, secrets: Mapping[str, str]) -> None:
        self.store, self.secrets = store, secrets

    @abstractmethod
    def place(self, plan: Plan, group: Group) -> dict[str, str] | None:
        """The addresses of the group's hosts and the router's, or None while there is no room."""

    def spawn(self, plan: Plan, group: Group, launch: Launch, facts: Facts) -> Launched:
        words = [plan.cluster.python or sys.executable, "-m", *self.prepare(launch, facts)]
        return self.child(words, launch)

    def release(self, group: Group) -> None:  # noqa: B027 (most targets hold nothing)
        """Give back the group's places."""

    def close(self) -> None:  # noqa: B027
        """Let go of the scheduler."""

    def child(self, words: Sequence[str], launch: Launch) -> Child:
        name = launch.process.name
        state = {STATE_FILE: str(self.store.router_state)} if name == ROUTER else {}
        return Child(words, self.store.log(name), {**self.secrets, **state})

    def prepare(self, launch: Launch, facts: Facts) -> list[str]:
        """Saves the launcher's instructions, and returns its module and arguments."""
        spec = self.store.specs / f"{launch.process.name}.json"
        spec.write_text(codec.dumps(launch))
        return launcher.arguments(spec, facts, lifeline=True)
