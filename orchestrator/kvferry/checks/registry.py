"""The rules, each with its id and the sentence that documents it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from kvferry.findings import Finding, Location


class Stage(IntEnum):
    """A stage runs only when the earlier ones have found no error, so it can rely on them."""

    READING = 0  # Raised while the files are read.
    VALUES = 1  # Each flag by itself.
    SETUP = 2
    PLAN = 3  # These rules take the plan as well.


@dataclass(frozen=True)
class Rule:
    id: str
    stage: Stage
    summary: str
    check: Callable[..., Iterable[Finding]] = lambda *_: ()


RULES = [
    Rule("syntax", Stage.READING, "The file is one YAML document, within the size limits."),
    Rule("schema", Stage.READING, "Every key is known, and its value has the right type."),
    Rule("catalog", Stage.READING, "The hardware, build and connector exist and go together."),
    Rule("model", Stage.READING, "The model is a catalog name, a hub id or a model's folder."),
    Rule("flag", Stage.READING, "A flag is set once at each level, and can be read."),
    Rule("R21", Stage.READING, "No value is a placeholder, or a variable that is not expanded."),
]


def rule[Check: Callable[..., Iterable[Finding]]](
    id: str, stage: Stage = Stage.SETUP
) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        summary = (check.__doc__ or "").partition("\n\n")[0]
        RULES.append(Rule(id, stage, " ".join(summary.split()), check))
        return check

    return register


def run(stage: Stage, *subjects: Any) -> Iterator[Finding]:
    for entry in (entry for entry in RULES if entry.stage is stage):
        yield from (replace(finding, rule=entry.id) for finding in entry.check(*subjects))


def warning(at: Location, cause: str, fix: str) -> Finding:
    return Finding(at, cause, fix, "warning")
