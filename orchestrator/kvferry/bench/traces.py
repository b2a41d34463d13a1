"""Reads request traces in Mooncake's and Azure's formats."""

import csv
import gzip
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import msgspec

from kvferry.bench.client import BenchError
from kvferry.bench.workloads import BLOCK_TOKENS, Session, Turn, Workload, own_blocks

_Length = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]
_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")


class _Row(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]  # In milliseconds.
    input_length: _Length
    output_length: _Length
    hash_ids: list[int] = []


def read_trace(path: Path) -> Workload:
    """A `.jsonl` file in Mooncake's format or a `.csv` file in Azure's, either maybe `.gz`."""
    name = path.name.lower()
    try:
        with (gzip.open if name.endswith(".gz") else open)(
            path, "rt", encoding="utf-8-sig"
        ) as file:
            lines = list(file)
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise BenchError(f"cannot read the trace {path}: {error}") from None
    read = _azure_rows if name.removesuffix(".gz").endswith(".csv") else _mooncake_rows
    numbered = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    rows = sorted(read(path, numbered), key=lambda row: row.timestamp) if numbered else []
    if not rows:
        raise BenchError(f"the trace {path} holds no request")
    sessions = [
        Session((row.timestamp - rows[0].timestamp) / 1e3, [_turn(index, row)])
        for index, row in enumerate(rows)
    ]
    return Workload(path.name, sessions)


def _turn(index: int, row: _Row) -> Turn:
    num_tokens = max(row.input_length, 1)
    unnamed = own_blocks(index, num_tokens - len(row.hash_ids) * BLOCK_TOKENS)
    return Turn(num_tokens, max(row.output_length, 1), [*row.hash_ids, *unnamed])


def _mooncake_rows(path: Path, lines: list[tuple[int, str]]) -> Iterator[_Row]:
    for number, line in lines:
        try:
            yield msgspec.json.decode(line, type=_Row, strict=False)
        except (msgspec.DecodeError, RecursionError) as error:
            raise BenchError(f"{path}:{number}: not a row of a Mooncake trace: {error}") from None


def _azure_rows(path: Path, lines: list[tuple[int, str]]) -> Iterator[_Row]:
    header: list[str] = []
    delimiter = max(",;\t", key=lines[0][1].count)
    for number, line in lines:
        try:
            reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            if not any(cells := [cell.strip() for cell in next(reader)]):
                continue
            if not header:
                header = [cell.lower() for cell in cells]
                if missing := [name for name in _AZURE_COLUMNS if name.lower() not in header]:
                    raise ValueError(f"the header lacks {', '.join(missing)}")
                continue
            row = dict(zip(header, cells, strict=True))
            time, num_in, num_out = (row[name.lower()] for name in _AZURE_COLUMNS)
            moment = datetime.fromisoformat(time)
            at_ms = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1e3
            fields = {"timestamp": at_ms, "input_length": num_in, "output_length": num_out}
            yield msgspec.convert(fields, _Row, strict=False)
        except (ValueError, csv.Error, msgspec.ValidationError) as error:
            raise BenchError(f"{path}:{number}: not a row of an Azure trace: {error}") from None
