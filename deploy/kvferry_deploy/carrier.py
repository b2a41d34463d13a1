"""Packs the installed kvferry into one Python script, which any image or node can run."""

import base64
import gzip
import importlib.util
import io
import tarfile
from collections.abc import Iterator
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

FILE_NAME = "kvferry-run.py"
PACKAGES = ("kvferry_deploy", "kvferry_router", "kvferry_connectors", "kvferry_engines")


@cache
def script() -> str:
    """The same code always gives the same text, so that an unchanged deployment stays as it is."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in _files():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    payload = base64.encodebytes(gzip.compress(archive.getvalue(), mtime=0)).decode()
    unpacker = Path(__file__).with_name("unpacker.py").read_text()
    return unpacker.replace('PAYLOAD = ""', f'PAYLOAD = """\n{payload}"""')


def _files() -> Iterator[tuple[str, bytes]]:
    for package in PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin
        folder = Path(spec.origin).parent
        for path in sorted(folder.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                yield str(path.relative_to(folder.parent)), path.read_bytes()
    # vLLM finds its plugins through the entry points.
    installed = distribution("kvferry")
    folder_name = f"kvferry-{installed.version}.dist-info"
    metadata = [
        f"{key}: {installed.metadata[key]}" for key in ("Metadata-Version", "Name", "Version")
    ]
    metadata += [f"Requires-Dist: {requirement}" for requirement in installed.requires or ()]
    yield f"{folder_name}/METADATA", "\n".join(metadata).encode()
    yield (
        f"{folder_name}/entry_points.txt",
        (installed.read_text("entry_points.txt") or "").encode(),
    )
