"""The Python source of released vLLM wheels, fetched once into the user's cache folder."""

import contextlib
import functools
import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
import venv
import zipfile
from pathlib import Path

import pytest

from kvferry_engines.patches import PATCHES
from kvferry_engines.patches.tree import locate

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvferry" / "vllm-source"
UNREACHABLE = re.compile(r"NewConnectionError|NameResolutionError|ProxyError|TimeoutError")
MORIIO = "distributed/kv_transfer/kv_connector/v1/moriio"


def copy_release(version, folder):
    """A `vllm` package in `folder`, with the files of that release which patches look at."""
    source, package = _source(version), folder / "vllm"
    files = {"__init__.py", *(f"{MORIIO}/{path.name}" for path in source.glob(f"{MORIIO}/*.py"))}
    for patch in PATCHES.values():
        files |= {part.place.file for part in (*patch.edits, *patch.own_fix, *patch.relies_on)}
    for file in files:
        (package / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / file, package / file)
    return package


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def _source(version):
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if importlib.metadata.version("vllm") == version:
            return locate(None)
    if not (CACHE / version).exists() and (fault := _download(version)):
        pytest.skip(f"cannot reach the package index for vLLM {version}: {fault}")
    return CACHE / version / "vllm"


@functools.cache
def _download(version):
    """Returns the fault if the index is out of reach; any other failure is an error."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        work = Path(name)
        venv.create(work / "tools", with_pip=True, symlinks=True)
        options = ["--no-deps", "--only-binary=:all:", "--no-cache-dir", "--retries=1"]
        pip = subprocess.run(
            [work / "tools/bin/python", "-m", "pip", "download", *options, f"vllm=={version}"],
            cwd=work,
            capture_output=True,
            text=True,
        )
        if pip.returncode and (fault := UNREACHABLE.search(pip.stderr)):
            return fault[0]
        assert pip.returncode == 0, pip.stderr
        with zipfile.ZipFile(next(work.glob("*.whl"))) as wheel:
            wheel.extractall(work / version, [n for n in wheel.namelist() if n.endswith(".py")])
        if not (CACHE / version).exists():  # Another test run may have been quicker.
            (work / version).rename(CACHE / version)
    return None
