"""Reads YAML into plain data, remembering each value's line and how it was typed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import yaml

from kvferry.findings import Finding, InvalidInput, Location, shown

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # With every alias expanded.

KeyPath = tuple[str | int, ...]

_WORDS: dict[str, bool | None] = dict.fromkeys(("", "~", "null"))
_WORDS |= dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
# Narrower than YAML 1.1, which would read 010 as eight and 12:30 as 750.
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}(_[0-9]{3}){0,9}")
_FLOAT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")


@dataclass
class Node:
    line: int
    value: Any  # A scalar, or a list or dict of nodes.
    text: str | None = None  # A scalar as it was typed.
    size: int = 1  # Values, with aliases expanded.
    num_chars: int = 0
    depth: int = 0
    key_lines: dict[str, int] = field(default_factory=dict)

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        return [n.plain() for n in self.value] if isinstance(self.value, list) else self.value


@dataclass(frozen=True)
class Document:
    file: str
    root: Node

    def at(self, *path: str | int) -> Location:
        """The line of the deepest part of `path` that the file has."""
        return Location(self.file, [self.root.line, *(line for line, _ in self._walk(path))][-1])

    def text(self, *path: str | int) -> str | None:
        nodes = [node for _, node in self._walk(path)]
        return nodes[-1].text if nodes and len(nodes) == len(path) else None

    def _walk(self, path: KeyPath) -> Iterator[tuple[int, Node]]:
        node = self.root
        for step in path:
            if isinstance(node.value, list) and isinstance(step, int) and step < len(node.value):
                node = node.value[step]
                yield node.line, node
            elif isinstance(node.value, dict) and isinstance(step, str):
                key = step if step in node.value else step.replace("_", "-")
                if key not in node.value:
                    return
                line, node = node.key_lines[key], node.value[key]
                yield line, node
            else:
                return


def read(path: Path) -> Document:
    with path.open("rb") as file:
        return parse(file.read(MAX_BYTES + 1), str(path))


def parse(content: bytes, file: str) -> Document:
    reader = _Reader(content, file)
    if len(content) > MAX_BYTES:
        reader.fail(1, f"the file is over the limit of {MAX_BYTES >> 20} MiB.", "check the path.")
    try:
        return Document(file, reader.root())
    except yaml.MarkedYAMLError as error:
        reader.fail(*_explain(error, content.splitlines()))
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        reader.fail(line, f"this is not plain text: {error.reason}.", "save the file as UTF-8.")


class _Reader:
    def __init__(self, content: bytes, file: str) -> None:
        self.file = file
        self.events: Iterator[Any] = yaml.parse(content, yaml.CSafeLoader)
        self.anchors: dict[str, Node] = {}

    def fail(self, line: int, cause: str, fix: str) -> NoReturn:
        raise InvalidInput(Finding(Location(self.file, line), cause, fix, rule="syntax"))

    def root(self) -> Node:
        starts = (event for event in self.events if isinstance(event, yaml.NodeEvent))
        roots = (node for event in starts if (node := self._node(event, 0)).value is not None)
        if (root := next(roots, None)) is None:
            self.fail(1, "the file is empty.", "start from an example: `kvferry init` lists them.")
        if second := next(roots, None):
            self.fail(second.line, "a second document starts here.", "keep one in each file.")
        return root

    def _node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                cause = f"the alias *{event.anchor} has no finished anchor above it."
                self.fail(line, cause, f"put &{event.anchor} on an earlier value, or quote this.")
            return self.anchors[event.anchor]
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            self.fail(line, f"the tag {shown(event.tag)} is not supported.", "quote the value.")
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag else scalar(event.value)
            node = Node(line, value, event.value, num_chars=len(event.value))
        else:
            node = self._collection(line, isinstance(event, yaml.MappingStartEvent), depth)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def _collection(self, line: int, is_mapping: bool, depth: int) -> Node:
        node, children = Node(line, None), []
        self._require_shallow(line, depth)
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            children.append(child := self._node(event, depth + 1))
            node.size += child.size
            node.num_chars += child.num_chars
            node.depth = max(node.depth, child.depth + 1)
            self._require_shallow(line, depth + node.depth)
            if node.size > MAX_VALUES or node.num_chars > 4 * MAX_BYTES:
                cause = f"with its aliases expanded, this is over {MAX_VALUES:,} values or 4 MiB."
                self.fail(event.start_mark.line + 1, cause, "use fewer nested aliases.")
        node.value = self._mapping(children, node.key_lines) if is_mapping else children
        return node

    def _require_shallow(self, line: int, depth: int) -> None:
        if depth > MAX_DEPTH:
            self.fail(line, f"values are nested over {MAX_DEPTH} deep.", "flatten them.")

    def _mapping(self, children: list[Node], lines: dict[str, int]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            if key.text is None:
                self.fail(key.line, "a key is a list or a mapping.", "quote text that has braces.")
            if key.text in own:
                cause = f"duplicate key {shown(key.text)}; line {lines[key.text]} has it too."
                self.fail(key.line, cause, "keep one of the two.")
            own[key.text], lines[key.text] = value, key.line
        if merge := own.pop("<<", None):
            for source in merge.value if isinstance(merge.value, list) else [merge]:
                if not isinstance(source.value, dict):
                    self.fail(lines["<<"], "`<<` merges only mappings.", "point it at a mapping.")
                spelt = {key.replace("_", "-") for key in own}
                for key in (k for k in source.value if k.replace("_", "-") not in spelt):
                    own[key], lines[key] = source.value[key], source.key_lines[key]
        return own


def scalar(text: str) -> object:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if len(text) < 40 and _FLOAT.fullmatch(text) else text


def _explain(error: yaml.MarkedYAMLError, lines: list[bytes]) -> tuple[int, str, str]:
    index = error.problem_mark.line if error.problem_mark else 0
    if index < len(lines) and re.match(rb" *(- *)?\t", lines[index]):
        return index + 1, "a tab indents this line, and YAML allows none.", "indent with spaces."
    context = error.context or ""
    if error.context_mark and re.search("flow|quoted|simple key", context):
        index = error.context_mark.line  # Where the unfinished bracket, quote or key began.
    return (
        index + 1,
        f"not valid YAML: {error.problem} {context}".strip() + ".",
        "check the indentation, quotes and brackets, and that a space follows each colon.",
    )
