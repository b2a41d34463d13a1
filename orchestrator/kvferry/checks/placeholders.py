"""Finds the stand-ins that are left when a recipe is copied and not finished."""

import re
from collections.abc import Iterator

from kvferry.files.document import Document, KeyPath, Node
from kvferry.findings import Finding, Location, Severity, shown

_STAND_IN = re.compile(
    r"PLACEHOLDER|REPLACE_|CHANGE_?ME|(?<![A-Za-z])X{3,}(?![A-Za-z])|\b[xX]{2,}\.[xX]{2,}\b"
    r"|(?:^|[/:=@])<[A-Za-z][\w .-]{2,60}>(?:$|[/:])"
)
_VARIABLE = re.compile(r"(?:^|[/:=])\$(?:\{\w+(?:[:?-][^{}]{0,200})?\}|[A-Z_][A-Z0-9_]*)(?:$|[/:])")
_MARKUP_KEYS = ("chat-template", "reasoning-config", "default-chat-template-kwargs")


def find(document: Document) -> Iterator[Finding]:
    for path, line, text in _scalars(document.root, ()):
        if any(str(step).replace("_", "-") in _MARKUP_KEYS for step in path):
            continue
        at = Location(document.file, line)
        if _STAND_IN.search(text):
            cause = f"{shown(text)} looks like a placeholder."
            yield Finding(at, cause, "put the real value in its place.", rule="R21")
        elif _VARIABLE.search(text):
            # A program may well read `$NAME` out of its own environment or arguments.
            is_passed_on = "env" in path or "args" in path
            cause = f"{shown(text)} has a variable in it, and kvferry expands none."
            severity: Severity = "warning" if is_passed_on else "error"
            yield Finding(at, cause, "write its value.", severity, rule="R21")


def _scalars(node: Node, path: KeyPath) -> Iterator[tuple[KeyPath, int, str]]:
    if isinstance(node.value, dict | list):
        children = node.value.items() if isinstance(node.value, dict) else enumerate(node.value)
        for step, child in children:
            yield from _scalars(child, (*path, step))
    elif node.text:
        yield path, node.line, node.text
