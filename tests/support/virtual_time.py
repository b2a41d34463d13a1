"""An event loop whose clock jumps to the next timer whenever nothing is left to do.

Sockets are real. Computing takes no time on this clock, so results do not depend on the machine
or on its load. Other processes and threads can take part: the clock waits until they sleep.
"""

import asyncio
import contextlib
import os
import selectors
import sys
import threading
import time
from pathlib import Path
from unittest import mock

_BUSY_POLL_S = 0.001
_RELIST_EVERY = 64


class _Threads:
    """The threads of one process."""

    def __init__(self, pid):
        self._folder = Path(f"/proc/{pid}/task")
        self._files = {}
        self._num_looks = 0

    def states(self):
        """None if one is running, and else something that changes whenever one has run."""
        if self._num_looks % _RELIST_EVERY == 0:
            self._relist()
        self._num_looks += 1
        try:
            for stat, _ in self._files.values():
                text = os.pread(stat, 128, 0)
                if text[text.rindex(b")") + 2] in b"RD":
                    return None
            return [os.pread(times, 128, 0) for _, times in self._files.values()]
        except ProcessLookupError:
            self._num_looks = 0
            return None

    def close(self, keep=()):
        for name in self._files.keys() - set(keep):
            for file in self._files.pop(name):
                os.close(file)

    def _relist(self):
        names = {path.name for path in self._folder.iterdir()} - {str(threading.get_native_id())}
        self.close(keep=names)
        for name in names - self._files.keys():
            with contextlib.suppress(OSError):
                paths = self._folder / name / "stat", self._folder / name / "schedstat"
                self._files[name] = [os.open(path, os.O_RDONLY) for path in paths]


class Clock(selectors.EpollSelector):
    def __init__(self):
        super().__init__()
        self.now_s = 1000.0
        self._others = []
        self._last_states = None

    def now(self):
        return self.now_s

    @contextlib.contextmanager
    def waiting_for(self, pid):
        threads = _Threads(pid)
        self._others.append(threads)
        try:
            yield
        finally:
            self._others.remove(threads)
            threads.close()

    def select(self, timeout=None):
        if (events := super().select(None if timeout is None else 0)) or not timeout:
            return events
        while self._others:
            states, before = [threads.states() for threads in self._others], self._last_states
            self._last_states, is_busy = states, None in states
            if events := super().select(_BUSY_POLL_S if is_busy else 0):
                return events
            if not is_busy and states == before:
                break
        self.now_s += timeout
        return []


def run(main):
    """Runs `main(clock)`. Modules of the router must have been imported by now."""
    clock, real = Clock(), time.monotonic
    users = [
        module
        for name, module in sys.modules.items()
        if name == "time" or name.startswith("kvferry")
        if getattr(module, "monotonic", None) is real
    ]
    with contextlib.ExitStack() as stack:
        for module in users:
            stack.enter_context(mock.patch.object(module, "monotonic", clock.now))
        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock)) as runner:
            return runner.run(main(clock))
