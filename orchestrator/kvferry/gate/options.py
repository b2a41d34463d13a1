"""The gate's settings: options of `kvferry gate`, and keys under `gate:` in a topology."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from kvferry.files.schema import Count, Section
from kvferry.flags.values import parse_integer
from kvferry_router.needles import MAX_NEEDLES
from kvferry_router.settings import Seconds

MAX_LENGTH_TOKENS = 1 << 24
Kind = Literal["needle", "cache", "gsm8k"]


def _lengths(value: object) -> object:
    """`2k,8k` or a list. As in vLLM, k is 1000 and K is 1024."""
    words = value if isinstance(value, list) else re.findall(r"[^,\s]+", str(value))
    lengths = [parse_integer(word) for word in words]
    if not lengths or not all(n and 0 < n <= MAX_LENGTH_TOKENS for n in lengths):
        raise ValueError(f"write lengths from 1 to {MAX_LENGTH_TOKENS} tokens, as 2000,8k,32K")
    return sorted(set(filter(None, lengths)))


class GateOptions(Section):
    kind: Kind = "needle"
    lengths: Annotated[list[int], BeforeValidator(_lengths)] | None = Field(
        None, description="Prompt lengths, in tokens."
    )
    seeds: Count = Field(3, description="Prompts at each length.")
    needles: Count = Field(10, le=MAX_NEEDLES, description="Codes hidden in each prompt.")
    min_score: float | None = Field(None, gt=0, le=1, description="The mean that passes.")
    max_tokens: int | None = Field(None, ge=1, description="The most that an answer may have.")
    timeout: Seconds = Field(1800.0, description="For each request.")
    ready_timeout: Seconds = Field(300.0, description="For the server to list its model.")
    pairs: bool | None = Field(None, description="Cover every pair. By default, if possible.")
    model: str | None = Field(None, description="By default, the server's first.")
    limit: int | None = Field(None, ge=1, description="gsm8k: how many of its questions.")
    dataset: Path | None = Field(None, description="gsm8k: a folder with a copy of the data.")

    @property
    def passing_score(self) -> float:
        return self.min_score or (1.0 if self.kind == "cache" else 0.8)


def _expand(value: object) -> object:
    return {"kind": value} if isinstance(value, str) else {} if value is True else value


GateKey = Annotated[GateOptions, BeforeValidator(_expand)]
