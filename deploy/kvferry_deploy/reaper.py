"""Ends the processes that carry a mark, and no others. Standard library only.

A mark is a variable with a random value, which every descendant inherits. Unlike a stored process
id, it cannot come to mean a stranger's process.
"""

import contextlib
import os
import signal
import time
from pathlib import Path

POLL_S = 0.05
KILL_WAIT_S = 30  # A process that holds a GPU can take this long to go.


def find(variable: str, value: str) -> set[int]:
    """Live processes with the mark, and those that share a process group with one.

    The groups count because vLLM's workers overwrite their environment when they set their title.
    """
    groups, marked_groups = {}, set()
    for pid, group in _live_processes():
        groups[pid] = group
        with contextlib.suppress(OSError):
            environ = Path(f"/proc/{pid}/environ").read_bytes()
            if f"{variable}={value}".encode() in environ.split(b"\0"):
                marked_groups.add(group)
    return {pid for pid, group in groups.items() if group in marked_groups} - {os.getpid()}


def stop(variable: str, value: str, grace_s: float) -> set[int]:
    """Ask the marked processes to end, then make them. Returns any that would not."""
    groups: set[int] = set()

    def remaining() -> set[int]:
        marked, live = find(variable, value), _live_processes()
        groups.update(group for pid, group in live if pid in marked)
        groups.intersection_update(group for _, group in live)  # An emptied id may be reused.
        return {pid for pid, group in live if group in groups} - {os.getpid()}

    _send(remaining(), signal.SIGTERM)
    kill_at = time.monotonic() + grace_s
    while (left := remaining()) and time.monotonic() < kill_at + KILL_WAIT_S:
        if time.monotonic() >= kill_at:
            _send(left, signal.SIGKILL)
        time.sleep(POLL_S)
    return left


def _live_processes() -> list[tuple[int, int]]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            state, _parent, group = stat.read_bytes().rpartition(b")")[2].split()[:3]
            # A process whose first thread has ended reads as a zombie while others hold its ports.
            if state != b"Z" or len(list((stat.parent / "task").iterdir())) > 1:
                found.append((int(stat.parent.name), int(group)))
    return found


def _send(pids: set[int], number: signal.Signals) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
