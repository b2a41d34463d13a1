"""Reads one level of a file (`engine`, `args` and a pool's own keys) into flags."""

import contextlib
import json
import re
import shlex
from collections.abc import Iterator
from typing import Any

from kvferry.files.document import MAX_DEPTH, Document, KeyPath
from kvferry.files.topology import EngineOptions, PoolSpec
from kvferry.findings import Finding, Location, shown
from kvferry.flags.table import canonical, specs
from kvferry.flags.values import Setting, Settings, parse_integer

POOL_KEYS = ("tp", "dp", "pp", "dcp", "ep")  # Each is also vLLM's short name for its flag.
_TRUTH = {"true": True, "false": False, "1": True, "0": False}

Typed = tuple[str, Any, Location]  # A flag as it was spelt, its value, and its line.


class FlagError(Exception):
    def __init__(self, cause: str, fix: str) -> None:
        self.cause, self.fix = cause, fix


def read(
    options: EngineOptions, document: Document, path: KeyPath, findings: list[Finding]
) -> Settings:
    flags = Settings()
    typed = [*_keys(options, document, path), *_raw(options.args, document, path, findings)]
    for spelling, value, at in typed:
        try:
            name, value = _normalised(spelling, value)
            if name in flags.by_name and _conflict(flags.get(name), value):
                raise FlagError(
                    f"`{name}` is set twice; line {flags.by_name[name].at.line} gives "
                    f"{shown(flags.get(name))} and this line {shown(value)}.",
                    "keep one of the two.",
                )
            flags.put(name, Setting(value, at))
        except FlagError as error:
            findings.append(Finding(at, error.cause, error.fix, rule="flag"))
    return flags


def _keys(options: EngineOptions, document: Document, path: KeyPath) -> Iterator[Typed]:
    for key in POOL_KEYS if isinstance(options, PoolSpec) else ():
        if (value := getattr(options, key)) is not None:
            yield key, value if key == "ep" else str(value), document.at(*path, key)
    for key, value in options.engine.items():
        where = (*path, "engine", key)
        if type(value) in (int, float) and "." not in key:
            value = document.text(*where)  # So that `revision: 0123` keeps its zero.
        yield key, value, document.at(*where)


def _raw(
    args: list[str], document: Document, path: KeyPath, findings: list[Finding]
) -> Iterator[Typed]:
    groups: list[tuple[str, list[str], Location]] = []
    for index, entry in enumerate(args):
        at = document.at(*path, "args", index)
        try:
            for word in _words(entry, is_line=document.text(*path, "args") is not None):
                if re.match(r"--?[A-Za-z][\w.+-]*(=|$)", word):
                    flag, equals, value = re.sub(r"^-O(\d)$", r"-O=\1", word).partition("=")
                    groups.append((flag, [value] if equals else [], at))
                elif groups:
                    groups[-1][1].append(word)
                else:
                    raise ValueError(f"{shown(word)} belongs to no flag")
        except ValueError as error:
            fix = "give flags only, each followed by its value, with every quote closed."
            findings.append(Finding(at, f"`args` cannot be read: {error}.", fix, rule="flag"))
    repeated: dict[str, list[str]] = {}
    for flag, values, at in groups:
        spec = specs().get(canonical(flag)[0])
        if spec and spec.kind == "repeated" and values:
            repeated.setdefault(flag, []).extend(values)
            yield flag, repeated[flag], at
        elif "." in flag and len(values) == 1:
            is_list = flag.endswith("+")
            yield flag.rstrip("+"), values[0].split(",") if is_list else _decoded(values[0]), at
        else:
            yield flag, True if not values else values[0] if len(values) == 1 else values, at


def _words(entry: str, is_line: bool) -> list[str]:
    """A pasted command line, or an entry such as `--seed 1`, holds several words."""
    if is_line or re.match(r"--?[A-Za-z][\w.+-]*\s", entry):
        return shlex.split(re.sub(r"\\\s", " ", entry) if is_line else entry)
    return [entry]


def _decoded(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return parse_integer(text) or text


def _normalised(spelling: str, value: Any) -> tuple[str, Any]:
    head, *inner_keys = spelling.split(".")
    name, is_negated = canonical(head)
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]*", name) or len(inner_keys) > MAX_DEPTH:
        raise FlagError(f"{shown(spelling)} is not a flag's name.", "write `name: value`.")
    if "\0" in str(value) or (isinstance(value, list) and any("\0" in str(v) for v in value)):
        raise FlagError(f"`{name}` has a NUL character in its value.", "take it out.")
    for key in reversed(inner_keys):
        value = {key: value}
    spec = specs().get(name)
    if value is None:
        return name, None
    if is_negated or (spec and not spec.takes_value):
        truth = _TRUTH.get(str(value).lower())
        if truth is None or (spec and spec.takes_value):
            cause = f"{shown(spelling)} with the value {shown(value)} is the wrong type."
            is_switch = not (spec and spec.takes_value)
            raise FlagError(cause, "write true or false." if is_switch else f"set `{name}`.")
        return name, truth != is_negated
    if isinstance(value, str) and value.lstrip().startswith("{"):
        return name, _mapping(name, value, required=bool(spec and spec.kind == "json"))
    return name, value


def _mapping(name: str, text: str, required: bool) -> Any:
    value = _decoded(text) if text.count("{") + text.count("[") < 10 * MAX_DEPTH else None
    if isinstance(value, dict) and (required or name.endswith(("config", "overrides"))):
        return value
    if required:
        raise FlagError(f"`{name}` is not valid JSON.", "write it as a YAML mapping, unquoted.")
    return text


def _conflict(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return any(_conflict(first[key], second[key]) for key in first.keys() & second.keys())
    return bool(first != second)
