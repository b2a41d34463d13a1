"""The flags of `vllm serve`, as generated from vLLM's own argument parser."""

import json
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

VLLM = "0.36.0"


@dataclass(frozen=True)
class FlagSpec:
    kind: str  # boolean, switch, integer, number, text, json, list or repeated
    aliases: list[str] = field(default_factory=list)
    negations: list[str] = field(default_factory=list)
    choices: list[str] = field(default_factory=list)

    @property
    def takes_value(self) -> bool:
        return self.kind not in ("boolean", "switch")


@cache
def specs() -> dict[str, FlagSpec]:
    entries = json.loads(
        (Path(__file__).parents[1] / "catalog/data/flags" / f"{VLLM}.json").read_bytes()
    )
    return {name: FlagSpec(**entry) for name, entry in entries.items()}


@cache
def _spellings() -> dict[str, tuple[str, bool]]:
    spellings = {"O": ("optimization-level", False)}
    for name, spec in specs().items():
        spellings |= dict.fromkeys(spec.aliases, (name, False))
        spellings |= dict.fromkeys(spec.negations, (name, True))
    return spellings | {name: (name, False) for name in specs()}


def canonical(spelling: str) -> tuple[str, bool]:
    """The flag's full name, and whether this spelling turns it off."""
    name = spelling.lstrip("-").replace("_", "-")
    if name not in _spellings() and name.startswith("no-"):
        return name.removeprefix("no-"), True
    return _spellings().get(name, (name, False))
