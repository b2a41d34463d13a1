"""The outside programs that these tests run, which `.ci/install` installs."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PATH = os.pathsep.join([str(ROOT / ".tools/programs/bin"), os.environ["PATH"], "/usr/sbin"])


def unavailable(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def require(*names):
    if missing := [name for name in names if not shutil.which(name, path=PATH)]:
        unavailable(f"needs {', '.join(missing)}; .ci/install installs them")


def run(*words, env=None, given=None, check=True):
    result = subprocess.run(
        list(map(str, words)),
        env=os.environ | {"PATH": PATH} | (env or {}),
        input=given,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert not (check and result.returncode), f"{words}:\n{result.stdout}{result.stderr}"
    return result


@contextmanager
def daemon(words, log, env=None, number=signal.SIGKILL):
    with log.open("ab") as output:
        process = subprocess.Popen(
            list(map(str, words)),
            env=os.environ | {"PATH": PATH} | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        process.send_signal(number)
        process.wait()
