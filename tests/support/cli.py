"""Runs the `kvferry` command as a user does."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

COMMAND = [sys.executable, "-m", "kvferry"]


def kvferry(*args, env=None, cwd=None, timeout=300):
    return subprocess.run(
        [*COMMAND, *map(str, args)],
        env=os.environ | (env or {}),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def spawn(*args, env):
    """In a session of its own, so that a test can signal it as a terminal would."""
    return subprocess.Popen(
        [*COMMAND, *map(str, args)],
        env=os.environ | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_for(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {timeout_s} s: {condition}"
        time.sleep(0.1)
    return result


def processes_using(state: Path):
    """Every live process that descends from a command run with this state folder."""
    return [
        process
        for process in psutil.process_iter(["environ", "status"])
        if (process.info["environ"] or {}).get("KVFERRY_STATE_DIR") == str(state)
        and process.info["status"] != psutil.STATUS_ZOMBIE
        and process.pid != os.getpid()
    ]
