"""A gate's result in words, tables and heat maps."""

from pathlib import Path

from kvferry import report
from kvferry.gate.result import Result, Series, Verdict
from kvferry.report import HeatMap, Table, Text

_DEPTH_BINS = 10
_MEANINGS: dict[Verdict, str] = {
    "pass": "the answers are right",
    "no result": "there is no answer to judge",
    "wrong": "the answers are wrong",
    "engine": "the answers are wrong even without a handoff, so the model or an engine is at fault",
    "transfer": "the answers are wrong only after a handoff, so the transfer is at fault",
}


def conclusion(result: Result) -> str:
    failed = [s for s in result.pairs if s.verdict == result.verdict] if not result.ok else []
    failed = failed or [s for s in result.lengths if s.verdict == result.verdict and not result.ok]
    where = "; ".join(filter(None, map(_place, failed[:4]))) + "; ..." * (len(failed) > 4)
    sentence = f"{'PASS' if result.ok else 'FAIL'}: {_MEANINGS[result.verdict]}"
    sentence += f" ({where})." if where else "."
    return "\n".join([sentence, *filter(None, [result.doubt]), *result.notes])


def _place(series: Series) -> str:
    route = " -> ".join(filter(None, (series.prefill, series.decode)))
    return " at ".join(filter(None, (route, f"{series.length:,} tokens" if series.length else "")))


def tables(result: Result) -> list[Table]:
    def percent(share: float | None) -> str | None:
        return None if share is None else f"{share:.0%}"

    def row(series: Series) -> list[object]:
        lost = [trial for trial in series.trials if trial.score is None]
        scores = map(percent, (series.mean, series.min, series.max, series.alone_mean))
        verdict = series.verdict if series.trials else "not tried"
        return [series.length, *scores, f"{len(lost)} of {len(series.trials)}", verdict]

    columns = ["Tokens", "Mean", "Min", "Max", "D alone", "No result", "Verdict"]
    found = [Table(f"{result.kind} on {result.model}", columns, list(map(row, result.lengths)))]
    if result.pairs:
        failed = [[s.prefill, s.decode, *row(s)] for s in result.pairs if s.verdict != "pass"]
        title = f"Pairs: {len(result.pairs) - len(failed)} of {len(result.pairs)} checks pass"
        found.append(Table(title, ["Prefill", "Decode", *columns] if failed else [], failed))
    return found


def depth_map(result: Result) -> HeatMap | None:
    def share(series: Series, part: int) -> float | None:
        found, missed = (
            sum(min(int(depth * _DEPTH_BINS), _DEPTH_BINS - 1) == part for depth in depths)
            for depths in (
                [depth for trial in series.trials for depth in trial.found_depths],
                [depth for trial in series.trials for depth in trial.missed_depths],
            )
        )
        return found / (found + missed) if found + missed else None

    if result.kind != "needle":
        return None
    return HeatMap(
        "Needles found, by length and depth",
        "Depth in the prompt, from",
        "Tokens",
        [f"{part / _DEPTH_BINS:.0%}" for part in range(_DEPTH_BINS)],
        [f"{series.length:,}" for series in result.lengths],
        [[share(series, part) for part in range(_DEPTH_BINS)] for series in result.lengths],
    )


def _pair_map(result: Result) -> HeatMap | None:
    worst: dict[tuple[str, str], float | None] = {}
    for series in sorted(
        result.pairs, key=lambda s: -1 if s.mean is None else s.mean, reverse=True
    ):
        worst[series.prefill or "none", series.decode or ""] = series.mean
    if not worst:
        return None
    rows, columns = (sorted(set(names)) for names in zip(*worst, strict=True))
    values = [[worst.get((prefill, decode)) for decode in columns] for prefill in rows]
    return HeatMap("Score of each pair", "Decode rank", "Prefill rank", columns, rows, values)


def _misses(result: Result) -> Table:
    rows = [
        [
            s.length,
            t.seed,
            t.prefill,
            t.decode,
            " ".join(f"{d:.0%}" for d in t.missed_depths),
            t.detail,
        ]
        for s in (*result.lengths, *result.pairs)
        for t in s.trials
        if t.score != 1
    ]
    columns = ["Tokens", "Seed", "Prefill", "Decode", "Depths missed", "Answer or error"]
    return Table("Misses", columns, rows)


def show(result: Result) -> None:
    for table in tables(result):
        table.print()
    if (heat := depth_map(result)) and result.verdict not in ("pass", "no result"):
        cells = ([v if v is None else f"{v:.0%}" for v in values] for values in heat.values)
        rows = [[name, *values] for name, values in zip(heat.rows, cells, strict=True)]
        Table(heat.title, [heat.y_label, *heat.columns], rows).print()


def write(folder: Path, result: Result) -> None:
    misses = _misses(result)
    blocks: list[report.Block | None] = [
        Text("", f"{result.url}\n{conclusion(result)}"),
        *tables(result),
        depth_map(result),
        _pair_map(result),
        misses if misses.rows else None,
    ]
    report.write(folder / "gate.html", f"Gate: {result.model}", list(filter(None, blocks)))
    (folder / "gate.json").write_text(result.model_dump_json(indent=1), encoding="utf-8")
