"""Puts a quiz to a server: at each length, and then over each pair of ranks."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from kvferry.gate.options import GateOptions
from kvferry.gate.quizzes import Quiz
from kvferry.gate.result import Result, Series, Trial
from kvferry.gate.server import GateError, Route, Server

Say = Callable[[str], None]
_WARM_UP_SEED = -1


class Examiner:
    def __init__(self, server: Server, quiz: Quiz, options: GateOptions, say: Say) -> None:
        self._server, self._quiz, self._options, self._say = server, quiz, options, say
        self._result = Result(kind=options.kind, url=server.url, model=server.model)

    async def run(self) -> Result:
        lengths = self._quiz.lengths()
        ranks = await self._server.ranks() if self._options.pairs is not False else None
        if self._options.pairs and ranks is None:
            raise GateError("covering pairs needs kvferry's router, and its KVFERRY_CONTROL_TOKEN.")
        await self._quiz.prepare()
        for length in lengths:
            self._result.lengths.append(series := self._series(length))
            if any(shorter.mean is None for shorter in self._result.lengths[:-1]):
                continue  # Each try could cost a whole timeout, and the verdict is settled.
            await self._quiz.ask(length, _WARM_UP_SEED, None)  # A new shape may have to compile.
            await self._fill(series, None, can_pin=ranks is not None)
        for length in self._pair_lengths():
            for routes in rounds(ranks or []):
                self._result.pairs += await asyncio.gather(*(self._pair(length, r) for r in routes))
        self._add_notes(ranks)
        return self._result

    def _series(self, length: int, **ranks: Any) -> Series:
        return Series(length=length, min_score=self._options.passing_score, **ranks)

    def _pair_lengths(self) -> list[int]:
        """Some faults begin at a length, so pairs get the longest that the model can answer."""
        answered = [s for s in self._result.lengths if s.mean is not None]
        if self._options.kind != "cache":
            answered = [s for s in answered if s.verdict != "engine"][-1:] or answered[:1]
        return [series.length for series in answered if series.length]

    async def _pair(self, length: int, route: Route) -> Series:
        series = self._series(length, prefill=route.prefill, decode=route.decode)
        series.trials.append(await self._ask(length, 0, route))
        if series.verdict != "pass":
            await self._fill(series, route, can_pin=True)
        return series

    async def _fill(self, series: Series, pin: Route | None, can_pin: bool) -> None:
        assert series.length
        for seed in range(len(series.trials), self._options.seeds):
            series.trials.append(await self._ask(series.length, seed, pin))
        if series.verdict == "wrong" and can_pin:
            worst = min(
                (t for t in series.trials if t.score is not None), key=lambda t: t.score or 0
            )
            if worst.decode and worst.prefill:
                alone = Route(None, worst.decode)
                series.alone = [
                    await self._ask(series.length, t.seed, alone) for t in series.trials
                ]
            elif worst.decode:
                series.alone = [worst]

    async def _ask(self, length: int, seed: int, pin: Route | None) -> Trial:
        began_s = time.monotonic()
        trial = await self._quiz.ask(length, seed, pin)
        trial.seconds = round(time.monotonic() - began_s, 3)
        outcome = f"no result: {trial.detail!r}" if trial.score is None else f"{trial.score:.0%}"
        self._say(f"{length:,} tokens, seed {seed}{f', {pin}' if pin else ''}: {outcome}")
        return trial

    def _add_notes(self, ranks: list[dict[str, Any]] | None) -> None:
        result = self._result
        trials = [t for series in (*result.lengths, *result.pairs) for t in series.trials]
        is_ours = any(trial.decode for trial in trials)
        if is_ours and ranks is None and self._options.pairs is None:
            result.notes.append("Set KVFERRY_CONTROL_TOKEN to cover every pair of ranks.")
        if is_ours and not any(trial.prefill for trial in trials):
            result.notes.append("No prompt went through a handoff.")
            result.doubt = result.notes.pop() if result.kind == "cache" else None
        if any(trial.is_cut_off and trial.missed_depths for trial in trials):
            result.notes.append(
                "Some wrong answers ran into --max-tokens. If the model was thinking, raise it."
            )


def rounds(ranks: list[dict[str, Any]]) -> list[list[Route]]:
    """Every pair once, and no rank twice in a round. An aggregated rank is its own pair."""

    def named(role: str, connector: str | None) -> list[str]:
        chosen = (r for r in ranks if r["role"] == role and connector in (None, r["connector"]))
        return [f"{r['engine']}:{r['rank']}" for r in chosen if r["state"] != "draining"]

    found = [[Route(None, rank) for rank in named("aggregated", None)]]
    for connector in dict.fromkeys(rank["connector"] for rank in ranks):
        prefills, decodes = named("prefill", connector), named("decode", connector)
        size = max(len(prefills), len(decodes))
        found += [
            [
                Route(p, decodes[d])
                for n, p in enumerate(prefills)
                if (d := (n + turn) % size) < len(decodes)
            ]
            for turn in range(size)
        ]
    return [routes for routes in found if routes]
