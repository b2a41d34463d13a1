"""What the doctor finds."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Result:
    subject: str
    verdict: Literal["ok", "warning", "failure", "skipped"]
    detail: str
    fix: str = ""
