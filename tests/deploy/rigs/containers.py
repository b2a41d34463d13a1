"""A stand-in for a container: its command, variables and files, in this machine's Python."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.deploy.rigs.programs import PATH

_ENTER = 'mount --bind "$1/../hosts" /etc/hosts; mount -t tmpfs none /run; cp -r "$1/run" /; shift; exec "$@"'  # noqa: E501


class Container:
    def __init__(self, folder, host, argv, env, files):
        """`folder` stands for its file system, and lies beside a file named `hosts`."""
        self.folder, self.host, self.argv, self.restarts = folder, host, argv, 0
        for own in ("run", "tmp"):
            (folder / own).mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            (folder / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            (folder / path[1:]).write_text(text)
        image = {"PATH": f"{Path(sys.executable).parent}:{PATH}", "TMPDIR": str(folder.parent)}
        self.env = image | {name: self._inside(value) for name, value in env.items()}
        self.log = folder / "log"
        self.process = self._start(argv, self.log)

    def restart_if_ended(self):
        """Returns the exit code that it had."""
        if (code := self.process.poll()) is not None:
            self.process, self.restarts = self._start(self.argv, self.log), self.restarts + 1
        return code

    def succeeds(self, argv):
        return self._start(argv, self.folder / "hooks.log").wait() == 0

    def stop(self, hook, grace_s):
        if hook:
            self.succeeds(hook)
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(grace_s)
        self.process.kill()
        self.process.wait()

    def _inside(self, word):
        return f"{self.folder}{word}" if word.startswith(("/kvferry/", "/tmp/kvferry-")) else word

    def _start(self, argv, log):
        words = [
            *self.host.prefix,
            "sh",
            "-ec",
            _ENTER,
            "sh",
            self.folder,
            *map(self._inside, argv),
        ]
        with log.open("ab") as output:
            return subprocess.Popen(
                words, env=self.env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
