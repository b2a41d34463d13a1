"""What a gate found. It is stored as JSON, so fields are only ever added."""

import statistics
from typing import Literal

from pydantic import BaseModel, computed_field

from kvferry.gate.options import Kind

# `wrong` does not say whose fault it is. `transfer` and `engine` do: D alone was right, or not.
Verdict = Literal["pass", "no result", "wrong", "engine", "transfer"]


class Trial(BaseModel):
    """One prompt. A timeout or an error has no score, and never counts as a wrong answer."""

    seed: int
    score: float | None
    found_depths: list[float] = []
    missed_depths: list[float] = []
    prompt_tokens: int | None = None
    seconds: float = 0.0
    prefill: str | None = None
    decode: str | None = None
    is_cut_off: bool = False
    detail: str = ""  # The start of a wrong answer, or why there is none.


def _mean(trials: list[Trial]) -> float | None:
    scores = [trial.score for trial in trials if trial.score is not None]
    return round(statistics.fmean(scores), 9) if scores else None


class Series(BaseModel):
    """The trials at one length, over one pair or wherever the server sends them."""

    length: int | None
    min_score: float
    prefill: str | None = None
    decode: str | None = None
    trials: list[Trial] = []
    alone: list[Trial] = []  # After a failure, the same prompts on a decode rank alone.

    @computed_field  # type: ignore[prop-decorator]
    @property
    def mean(self) -> float | None:
        return _mean(self.trials)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def min(self) -> float | None:
        return min((t.score for t in self.trials if t.score is not None), default=None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def max(self) -> float | None:
        return max((t.score for t in self.trials if t.score is not None), default=None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def alone_mean(self) -> float | None:
        return _mean(self.alone)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        if self.mean is None:
            return "no result"
        if self.mean >= self.min_score:
            return "pass"
        if self.alone_mean is None:
            return "wrong"
        return "transfer" if self.alone_mean >= self.min_score else "engine"


class Result(BaseModel):
    format: Literal[1] = 1
    kind: Kind
    url: str
    model: str
    lengths: list[Series] = []
    pairs: list[Series] = []
    notes: list[str] = []
    doubt: str | None = None  # Why even right answers prove nothing.

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        verdicts = {series.verdict for series in (*self.lengths, *self.pairs)}
        gravest: tuple[Verdict, ...] = ("transfer", "engine", "wrong", "no result")
        found = next((verdict for verdict in gravest if verdict in verdicts), None)
        return found or ("pass" if verdicts and not self.doubt else "no result")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return self.verdict == "pass"
