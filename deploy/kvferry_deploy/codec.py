"""Dataclasses to JSON and back, for programs that have only the standard library."""

import dataclasses
import hashlib
import json
import types
import typing
from enum import Enum
from functools import cache
from typing import Any, TypeVar

FORMAT = 1

T = TypeVar("T")
_field_types = cache(typing.get_type_hints)


def dumps(value: Any) -> str:
    return json.dumps({"format": FORMAT} | dataclasses.asdict(value))


def loads(kind: type[T], text: str) -> T:
    """Raises ValueError if the text is not what `dumps` makes of a `kind`."""
    try:
        fields = json.loads(text)
        if (found := fields.pop("format")) != FORMAT:
            raise ValueError(f"its format is {found}, not {FORMAT}")
        return typing.cast(T, _build(kind, fields))
    except (TypeError, LookupError, AttributeError) as error:
        raise ValueError(repr(error)) from error


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def _build(kind: Any, value: Any) -> Any:
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if value is None:
        return None
    if origin in (types.UnionType, typing.Union):  # `X | None`, or `str | Ref`.
        return _build(
            args[0] if types.NoneType in args or isinstance(value, str) else args[1], value
        )
    if origin in (tuple, list):
        return origin(_build(args[0], item) for item in value)
    if origin is dict:
        return {_build(args[0], key): _build(args[1], item) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**{key: _build(_field_types(kind)[key], item) for key, item in value.items()})
    return kind(value) if isinstance(kind, type) and issubclass(kind, Enum) else value
