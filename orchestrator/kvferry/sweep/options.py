"""The keys under `sweep:` in a topology."""

import math
from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from kvferry.files.schema import Count, Section, Whole, listed

MAX_CELLS = 1000
Concurrency = Annotated[Whole, Field(ge=1, le=1 << 16)]
Tokens = Annotated[Whole, Field(ge=1, le=1 << 24)]


class CellSpec(Section):
    """Every other key is the topology's, and overrides it."""

    model_config = ConfigDict(extra="allow")

    name: str | None = Field(None, description="What reports call it.")
    concurrency: Annotated[list[Concurrency], BeforeValidator(listed)] = Field(
        [], description="Measure at just these, and do not search."
    )


class SweepOptions(Section):
    matrix: dict[str, Annotated[list[JsonValue], BeforeValidator(listed), Field(min_length=1)]] = (
        Field({}, description="Topology keys, such as `decode.tp`, and the values to cross.")
    )
    cells: list[CellSpec] = Field([], description="Each is crossed with the matrix.")
    input_tokens: Tokens = Field(1024, description="Of each prompt.")
    output_tokens: Tokens = Field(128, description="Of each answer.")
    trace: Path | None = Field(None, description="Take the lengths from this trace instead.")
    step: Concurrency = Field(16, description="The precision of the search.")
    max_concurrency: Concurrency | None = Field(None, description="If below the engines' own.")
    min_gain: float = Field(0.05, ge=0, lt=1, description="Stop when a doubling gains less.")
    rounds: Count = Field(3, description="Measured requests for each client, at each point.")
    gate: bool = Field(True, description="Whether a cell must pass the gate to be measured.")

    @model_validator(mode="after")
    def _is_not_too_large(self) -> Self:
        if math.prod(map(len, self.matrix.values())) * max(len(self.cells), 1) > MAX_CELLS:
            raise ValueError(f"keep it to {MAX_CELLS} cells")
        return self
