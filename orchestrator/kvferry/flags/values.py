"""An engine's flags, each with the line that set it."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvferry.findings import Location
from kvferry.flags.table import specs


@dataclass(frozen=True)
class Setting:
    value: Any  # True or False, text as typed, or a list or dict. None takes the flag away.
    at: Location
    is_default: bool = False  # It comes from the catalog, not from the user.


@dataclass
class Settings:
    """Flags or variables by name."""

    by_name: dict[str, Setting] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        value = self.by_name[name].value if name in self.by_name else None
        return default if value is None else value

    def values(self) -> dict[str, Any]:
        return {name: setting.value for name, setting in self.by_name.items()}

    def integer(self, name: str) -> int | None:
        return parse_integer(self.get(name, ""))

    def section(self, name: str) -> dict[str, Any]:
        value = self.get(name)
        return value if isinstance(value, dict) else {}

    def set_by_user(self, name: str) -> Location | None:
        setting = self.by_name.get(name)
        return setting.at if setting and name in self and not setting.is_default else None

    def put(self, name: str, setting: Setting) -> None:
        value = merged(self.get(name), setting.value)
        self.by_name[name] = Setting(value, setting.at, setting.is_default)


def merged(below: Any, above: Any) -> Any:
    """Mappings merge key by key; anything else is replaced."""
    if isinstance(below, dict) and isinstance(above, dict):
        return below | {key: merged(below.get(key), value) for key, value in above.items()}
    return above


def parse_integer(value: object) -> int | None:
    """A count as vLLM reads it: `32k` is 32,000 and `32K` is 32,768."""
    match = re.fullmatch(r"(-?[0-9][0-9_]{0,30})(?:(\.[0-9]+)?([kmgt])|([KMGT]))?", str(value))
    if match is None or "__" in match[1] or match[1].endswith("_"):
        return None
    whole, fraction, decimal, binary = match.groups()
    if decimal:
        return int(float(whole + (fraction or "")) * 1000 ** ("kmgt".index(decimal) + 1))
    return int(whole) << (10 * ("KMGT".index(binary) + 1) if binary else 0)


def command_line(flags: Mapping[str, Any]) -> Iterator[Any]:
    """The words that give vLLM these flags. A value that is a tuple is passed on whole."""
    for name, value in flags.items():
        kind = specs()[name].kind if name in specs() else None
        if value is None or (value is False and kind == "switch"):
            continue
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        elif isinstance(value, list) and kind == "repeated":
            yield from (f"--{name}={_word(item)}" for item in value)
        elif isinstance(value, list) and kind in ("list", None):
            yield from (f"--{name}", *map(_word, value)) if value else ()
        elif isinstance(value, str) and value.startswith("-"):
            yield f"--{name}={value}"  # As a word of its own it would be read as a flag.
        else:
            yield from (f"--{name}", value if isinstance(value, tuple) else _word(value))


def _word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
