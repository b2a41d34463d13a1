"""Reads the ends of log files."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

BYTES_PER_LINE = 400  # A first guess, which doubles until it is enough.
MAX_TAIL_BYTES = 64 << 20


def tail(path: Path, num_lines: int, end: int | None = None) -> list[str]:
    """The last lines before the offset `end`, or before the file's end."""
    with path.open("rb") as file:
        end = file.seek(0, os.SEEK_END) if end is None else end
        size = num_lines * BYTES_PER_LINE
        while True:
            start = file.seek(max(end - size, 0))
            lines = _lines(file.read(end - start))
            if start == 0 or len(lines) > num_lines or size >= MAX_TAIL_BYTES:
                return lines[max(len(lines) - num_lines, 0) :]
            size *= 2


def follow(
    paths: Mapping[str, Path], num_lines: int, go_on: Callable[[], bool], poll_s: float
) -> Iterator[tuple[str, str]]:
    """Each log's last lines and then its new ones, by name, for as long as `go_on` holds."""
    offsets = {name: path.stat().st_size for name, path in paths.items()}
    for name, path in paths.items():
        yield from ((name, line) for line in tail(path, num_lines, offsets[name]))
    is_open = go_on()
    while is_open:
        time.sleep(poll_s)
        is_open = go_on()
        for name, path in paths.items():
            with path.open("rb") as file:
                file.seek(offsets[name])
                whole, newline, _unfinished = file.read().rpartition(b"\n")
            offsets[name] += len(whole + newline)
            yield from ((name, line) for line in _lines(whole))


def _lines(content: bytes) -> list[str]:
    return content.decode(errors="replace").splitlines()
