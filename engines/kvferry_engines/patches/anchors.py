"""Finding and replacing lines inside a named class or function. No files are touched here."""

import ast
from functools import lru_cache
from textwrap import dedent

from kvferry_engines.patches.patch import Place, Sign


class Mismatch(Exception):
    """The source is not what a patch was written for."""


def block(text: str) -> list[str]:
    return dedent(text).strip("\n").split("\n")


def require(source: str, sign: Sign) -> None:
    span = _span(source, sign.place)
    if not any(sign.text in line for line in source.split("\n")[span.start : span.stop]):
        raise Mismatch(f"{sign.place} has no `{sign.text}`")


def swap(source: str, place: Place, old: list[str], new: list[str]) -> str:
    """Swapping `new` for `old` in the result gives `source` back, byte for byte."""
    lines = source.split("\n")
    starts = [
        number
        for number in _span(source, place)
        if lines[number : number + len(old)] == _styled(old, like=lines[number])
    ]
    if len(starts) != 1:
        count = f"{len(starts)} anchors" if starts else "no anchor"
        raise Mismatch(f"{place} has {count} `{old[0]}{' ...' if old[1:] else ''}`")
    start = starts[0]
    lines[start : start + len(old)] = _styled(new, like=lines[start])
    return "\n".join(lines)


def _styled(lines: list[str], like: str) -> list[str]:
    indent = like.removesuffix(like.lstrip())
    ending = "\r" if like.endswith("\r") else ""
    return [(indent + line if line else "") + ending for line in lines]


def _span(source: str, place: Place) -> range:
    spans = _spans(source, place.file)
    if place.name not in spans:
        raise Mismatch(f"there is no {place}")
    return spans[place.name]


@lru_cache(maxsize=32)
def _spans(source: str, file: str) -> dict[str, range]:
    """The line numbers, from 0, of each top-level class and function, and of each method."""
    spans: dict[str, range] = {}

    def collect(body: list[ast.stmt], prefix: str) -> None:
        for node in body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                spans[prefix + node.name] = range(node.lineno - 1, node.end_lineno or 0)
            if isinstance(node, ast.ClassDef):
                collect(node.body, f"{prefix}{node.name}.")

    collect(ast.parse(source.encode(), file).body, "")
    return spans
