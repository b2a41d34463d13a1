"""What a sweep stores. Fields are only ever added, so that every release reads every result."""

from pathlib import Path
from typing import Any, Literal

import msgspec

from kvferry.bench import Summary
from kvferry.gate.result import Result as GateResult
from kvferry_deploy.store import write_whole

FILE_NAME = "sweep.json"
Status = Literal["pending", "refused", "failed", "done"]


class ResultError(Exception):
    pass


class Point(msgspec.Struct):
    concurrency: int
    passed: bool
    summary: Summary

    @property
    def tokens_per_s(self) -> float:
        return self.summary.output_tokens_per_s

    @property
    def user_tokens_per_s(self) -> float | None:
        tpot_s = self.summary.tpot_s and self.summary.tpot_s.mean
        return 1 / tpot_s if tpot_s else None


class CellResult(msgspec.Struct, kw_only=True):
    format: Literal[1] = 1
    name: str
    status: Status = "pending"
    reason: str = ""  # Why it was refused, why it failed, or why the search stopped.
    topology: str = ""
    model: str = ""
    hardware: str = ""
    image: str | None = None
    shape: str = ""
    cards: int = 0
    dies: int = 0
    speculation: dict[str, Any] = {}
    simulation: str | None = None  # Where simulated engines took their timing from.
    plan: dict[str, Any] | None = None
    gate: dict[str, Any] | None = None
    points: list[Point] = []
    best_concurrency: int | None = None

    @property
    def best(self) -> Point | None:
        return next((p for p in self.points if p.concurrency == self.best_concurrency), None)

    @property
    def tokens_per_s_per_die(self) -> float:
        return self.best.tokens_per_s / self.dies if self.best else 0.0

    def keep_gate(self, result: GateResult) -> None:
        self.gate = result.model_dump()


class SweepResult(msgspec.Struct, kw_only=True):
    format: Literal[1] = 1
    name: str
    kvferry: str  # Its version, which is the load generator's too.
    cells: list[CellResult]


def save(path: Path, result: CellResult | SweepResult) -> None:
    write_whole(path, msgspec.json.format(msgspec.json.encode(result), indent=1).decode())


def load[T](path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ResultError(f"{path} is not a result that this kvferry can read: {error}.") from None


def load_sweep(path: Path) -> SweepResult:
    """`path` is a sweep's folder, or the JSON file in it."""
    file = path / FILE_NAME if path.is_dir() else path
    if not file.is_file():
        raise ResultError(f"{file} does not exist. Give the folder that `kvferry sweep` wrote.")
    return load(file, SweepResult)
