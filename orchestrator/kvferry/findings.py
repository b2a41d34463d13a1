"""What is wrong with a user's file: where, why, and what to do about it."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning"]


@dataclass(frozen=True, order=True)
class Location:
    file: str
    line: int = 1

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Finding:
    at: Location
    cause: str
    fix: str
    severity: Severity = "error"
    rule: str = ""

    def __str__(self) -> str:
        return f"{self.at}: {self.severity} [{self.rule}]: {self.cause}\n  fix: {self.fix}"


class InvalidInput(Exception):
    """Reading cannot go on. Carries everything that was found up to that point."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__("\n".join(map(str, findings)))
        self.findings = list(findings)


def closest(word: str, known: Iterable[str]) -> str | None:
    spellings = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower()[:100], spellings, n=1, cutoff=0.6)
    return spellings[matches[0]] if matches else None


def suggest(word: str, known: Iterable[str]) -> str:
    """The fix for a name that is not one of `known`."""
    names = list(known)
    if match := closest(word, names):
        return f"did you mean `{match}`?"
    return f"use one of: {', '.join(names)}."


def shown(value: object) -> str:
    """A user's value, short and free of control characters, to quote in a message."""
    text = repr(value)[1:-1] if isinstance(value, str) else repr(value)
    return f"`{text if len(text) <= 80 else text[:77] + '...'}`"
