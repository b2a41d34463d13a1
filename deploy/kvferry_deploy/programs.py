"""Runs a scheduler's own commands. Standard library only."""

import os
import queue
import shlex
import subprocess
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from kvferry_deploy.status import DeployError


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict, repr=False)

    def run(self, given: str = "") -> str:
        """Its output, or an error that quotes its complaint."""
        with self._start(subprocess.PIPE) as process:
            output, complaint = process.communicate(given)
        if process.returncode:
            raise DeployError(f"`{shlex.join(self.words)}` failed: {complaint.strip()}")
        return output

    @contextmanager
    def running(self) -> Iterator[str]:
        """Gives the first line of a command that then goes on, until it is no longer needed."""
        with self._start(subprocess.STDOUT) as process:
            assert process.stdout
            try:
                line = process.stdout.readline()
                threading.Thread(target=deque, args=(process.stdout, 0), daemon=True).start()
                yield line.strip()
            finally:
                process.terminate()

    def _start(self, stderr: int) -> subprocess.Popen[str]:
        try:
            return subprocess.Popen(
                self.words,
                env={**os.environ, **self.env},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                errors="replace",
            )
        except FileNotFoundError:
            raise DeployError(
                f"this target needs `{self.words[0]}`, which is not on PATH."
            ) from None


def lines_of(commands: Mapping[str, Command], at_once: bool) -> Iterator[tuple[str, str]]:
    """The commands' lines by name: as they come, or else one command's after another's."""
    shared: queue.Queue[tuple[str, str] | None] = queue.Queue()
    queues = [shared if at_once else queue.Queue() for _ in commands]

    def pump(
        name: str, process: subprocess.Popen[str], lines: queue.Queue[tuple[str, str] | None]
    ) -> None:
        for line in process.stdout or ():
            lines.put((name, line.rstrip("\n")))
        lines.put(None)

    with ExitStack() as stack:
        for (name, command), lines in zip(commands.items(), queues, strict=True):
            process = command._start(subprocess.STDOUT)
            stack.callback(process.wait)
            stack.callback(process.terminate)
            threading.Thread(target=pump, args=(name, process, lines), daemon=True).start()
        for lines in queues:
            yield from iter(lines.get, None)
