"""A vLLM package on disk. Changes are held in memory, and then saved all together or not at all."""

import contextlib
import fcntl
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


class NoVllm(Exception):
    pass


def locate(root: Path | None) -> Path:
    """`root` is the package or the folder that holds it; None means this Python's own vLLM."""
    if root is None:
        spec = importlib.util.find_spec("vllm")  # Does not import it.
        if spec is None or spec.origin is None:
            raise NoVllm("this Python has no vLLM. Run it in the engine's image, or give --root.")
        return Path(spec.origin).parent
    for folder in (root / "vllm", root):
        if any((folder / part).is_dir() for part in ("model_executor", "distributed", "v1")):
            return folder.absolute()
    raise NoVllm(f"{root} is not a vllm package, and holds none.")


class Tree:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._saved: dict[str, str] = {}
        self._staged: dict[str, str] = {}

    def read(self, file: str) -> str:
        if file not in self._saved:
            self._saved[file] = (self.root / file).read_bytes().decode()
        return self._staged.get(file, self._saved[file])

    def stage(self, sources: dict[str, str]) -> None:
        for file, source in sources.items():
            compile(source.encode(), file, "exec", dont_inherit=True)
        self._staged |= sources

    def save(self) -> None:
        """Files are replaced, never rewritten: a starting engine reads a whole one, and a package
        cache that shares them through links keeps its own."""
        changed = [file for file, source in self._staged.items() if source != self._saved[file]]
        with contextlib.ExitStack() as spares, contextlib.ExitStack() as undo:
            # Both versions are written first, so that undoing needs no room on the disk.
            versions = [
                (
                    path := self.root / file,
                    spares.enter_context(_spare(path, self._saved[file])),
                    spares.enter_context(_spare(path, self._staged[file])),
                )
                for file in changed
            ]
            for path, old, new in versions:
                _drop_bytecode(path)
                new.replace(path)
                undo.callback(old.replace, path)
            undo.pop_all()


@contextlib.contextmanager
def locked(root: Path) -> Iterator[Tree]:
    """The lock is on the folder itself, which works on a read-only image and leaves nothing."""
    folder = os.open(root, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield Tree(root)
    finally:
        os.close(folder)


@contextlib.contextmanager
def _spare(path: Path, source: str) -> Iterator[Path]:
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    spare = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as stream:
            stream.write(source.encode())
            stream.flush()
            os.fsync(descriptor)
        shutil.copymode(path, spare)
        yield spare
    finally:
        spare.unlink(missing_ok=True)


def _drop_bytecode(path: Path) -> None:
    """An image may hold bytecode that Python never checks against the source."""
    for bytecode in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
        bytecode.unlink(missing_ok=True)
