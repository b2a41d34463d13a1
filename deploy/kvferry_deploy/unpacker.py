"""kvferry in one file. `python3 kvferry-run.py MODULE [ARG...]` unpacks it and runs a module."""

import base64
import hashlib
import io
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

CARRIED = "KVFERRY_CARRIED"
PAYLOAD = ""


def unpack() -> Path:
    name = f"kvferry-{os.getuid()}-{hashlib.sha256(PAYLOAD.encode()).hexdigest()[:16]}"
    folder = Path(tempfile.gettempdir(), name)
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(prefix=name))
        with tarfile.open(fileobj=io.BytesIO(base64.b64decode(PAYLOAD))) as tar:
            tar.extraction_filter = lambda member, _: member
            tar.extractall(draft)
        try:
            draft.rename(folder)
        except OSError:  # Another process was first.
            shutil.rmtree(draft)
    if folder.lstat().st_uid != os.getuid():
        sys.exit(f"kvferry: {folder} belongs to another user. Set TMPDIR to a folder of your own.")
    return folder


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this file runs on whatever a node has)
        sys.exit(
            f"kvferry needs Python 3.11 or later; {sys.executable} is {sys.version.split()[0]}."
        )
    folder = str(unpack())
    paths = dict.fromkeys([folder, *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    env = os.environ | {CARRIED: folder, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    os.execve(sys.executable, [sys.executable, "-m", *sys.argv[1:]], env)


if __name__ == "__main__":
    main()
