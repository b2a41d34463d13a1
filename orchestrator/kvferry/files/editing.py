"""Changes a document's values, keeping the line of each and how it was typed."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import yaml

from kvferry.files import document
from kvferry.files.document import Node


def node_of(value: Any, line: int = 1) -> Node:
    if isinstance(value, dict):
        nodes = {key: node_of(item, line) for key, item in value.items()}
        return Node(line, nodes, key_lines=dict.fromkeys(nodes, line))
    if isinstance(value, list):
        return Node(line, [node_of(item, line) for item in value])
    return Node(line, value, value if isinstance(value, str) else json.dumps(value))


def child(parent: Node | None, key: str) -> Node | None:
    if parent is None or not isinstance(parent.value, dict):
        return None
    found: Node | None = parent.value.get(_spelling(parent, key))
    return found


def without(parent: Node, *keys: str) -> Node:
    gone = {_spelling(parent, key) for key in keys}
    return replace(parent, value={k: node for k, node in parent.value.items() if k not in gone})


def put(parent: Node | None, path: list[str], node: Node) -> Node:
    """A copy with `node` at `path`. Mappings merge key by key, and null removes a key."""
    if not path and not isinstance(node.value, dict):
        return node
    if parent is None or not isinstance(parent.value, dict):
        parent = Node(node.line, {})
    if not path:
        for key, item in node.value.items():
            parent = put(parent, [key], item)
        return parent
    key = _spelling(parent, path[0])
    changed = put(parent.value.get(key), path[1:], node)
    if changed.value is None:
        return without(parent, key)
    is_new = key not in parent.value or not isinstance(changed.value, dict)
    lines = parent.key_lines | ({key: node.line} if is_new else {})
    return replace(parent, value=parent.value | {key: changed}, key_lines=lines)


def _spelling(parent: Node, key: str) -> str:
    return next((k for k in parent.value if k.replace("_", "-") == key.replace("_", "-")), key)


def dump(root: Node) -> str:
    """YAML that reads back as the same values. Comments and anchors are not kept."""
    events = yaml.StreamStartEvent(), yaml.DocumentStartEvent(), *_events(root)
    ending = yaml.DocumentEndEvent(), yaml.StreamEndEvent()
    return str(yaml.emit([*events, *ending], allow_unicode=True, width=100))


def _events(node: Node, is_top: bool = True) -> Iterator[yaml.Event]:
    value = node.value
    if isinstance(value, dict):
        is_flat = not is_top and all(item.text for item in value.values())
        yield yaml.MappingStartEvent(None, None, True, flow_style=is_flat)
        for key, item in value.items():
            yield from (*_events(node_of(key)), *_events(item, is_top=False))
        yield yaml.MappingEndEvent()
    elif isinstance(value, list):
        yield yaml.SequenceStartEvent(None, None, True, flow_style=all(i.text for i in value))
        for item in value:
            yield from _events(item, is_top=False)
        yield yaml.SequenceEndEvent()
    else:
        needs_quotes = isinstance(value, str) and document.scalar(value) != value
        text = "null" if value is None else node.text or ""
        yield yaml.ScalarEvent(None, None, (True, True), text, style='"' if needs_quotes else None)
