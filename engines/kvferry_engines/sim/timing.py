"""How long an engine's steps take. `calibration` has the figures of each model and device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict


@dataclass(slots=True)
class Batch:
    """One rank's work in one step."""

    num_prefill_tokens: int = 0
    # Each prefilled token, times the tokens before it.
    num_attended: float = 0
    num_decodes: int = 0
    num_context_tokens: float = 0

    def add_prefill(self, num_tokens: int, num_before: int) -> None:
        self.num_prefill_tokens += num_tokens
        self.num_attended += num_tokens * (num_before + num_tokens / 2)


class Timing(BaseSettings):
    """Each field is also a variable: `KVFERRY_SIM_SPEED`, and so on.

    The defaults are fitted to published figures for one DP rank of GLM-5.2-FP8 on MI355X.
    """

    model_config = SettingsConfigDict(env_prefix="KVFERRY_SIM_", frozen=True)

    speed: float = Field(1.0, gt=0, description="Divides every duration; `inf` removes them.")
    request_s: float = Field(0.03, ge=0, description="A request's way through the API server.")
    prefill_base_s: float = Field(0.1, ge=0, description="Any step that holds a prefill.")
    prefill_token_s: float = Field(0.147e-3, ge=0)
    attention_s: float = Field(0.23e-9, ge=0, description="A prefilled token, for each before it.")
    expert_token_s: float = Field(
        0.041e-3, ge=0, description="Under EP, a token that the other ranks prefill, on average."
    )
    decode_step_s: float = Field(0.0314, ge=0, description="Any step that only decodes.")
    decode_sequence_s: float = Field(0.93e-3, ge=0)
    context_token_s: float = Field(3e-9, ge=0, description="A token that a decode reads.")
    tokens_per_step: float = Field(1.0, ge=1, description="Accepted under speculation.")
    transfer_token_s: float = Field(1e-6, ge=0)

    def step_s(self, batches: Sequence[Batch]) -> float:
        """One step of ranks that step together: the slowest sets the pace."""
        total = sum(batch.num_prefill_tokens for batch in batches)
        expert_s = self.expert_token_s / max(len(batches) - 1, 1)
        slowest_s = max(
            self.prefill_token_s * batch.num_prefill_tokens
            + self.attention_s * batch.num_attended
            + expert_s * (total - batch.num_prefill_tokens)
            + self.decode_sequence_s * batch.num_decodes
            + self.context_token_s * batch.num_context_tokens
            for batch in batches
        )
        return ((self.prefill_base_s if total else self.decode_step_s) + slowest_s) / self.speed

    def prefill_s(
        self, num_tokens: int, num_cached: int = 0, batch_tokens: int = 8192, busy_ranks: int = 1
    ) -> float:
        """The steps for a prompt's uncached part, while `busy_ranks` of an EP group do the same."""
        duration_s = 0.0
        for start in range(num_cached, num_tokens, batch_tokens):
            batch = Batch()
            batch.add_prefill(min(batch_tokens, num_tokens - start), start)
            duration_s += self.step_s([batch] * min(busy_ranks, 2))
        return duration_s

    def decode_s(self, num_sequences: int, context_tokens: float = 0) -> float:
        """A decode step of a rank's sequences, each with that context."""
        context = num_sequences * context_tokens
        return self.step_s([Batch(num_decodes=num_sequences, num_context_tokens=context)])

    def tpot_s(self, num_sequences: int, context_tokens: float = 0) -> float:
        return self.decode_s(num_sequences, context_tokens) / self.tokens_per_step

    def transfer_s(self, num_tokens: int) -> float:
        return self.transfer_token_s * num_tokens / self.speed

    def frontend_s(self) -> float:
        return self.request_s / self.speed

    def lone_ttft_s(self, num_tokens: int, batch_tokens: int = 8192) -> float:
        """A cold prompt on idle engines, with its handoff."""
        handoff_s = self.transfer_s(num_tokens) + self.decode_s(1, num_tokens)
        return 2 * self.frontend_s() + self.prefill_s(num_tokens, 0, batch_tokens) + handoff_s

    def steps_for(self, num_tokens: float) -> int:
        return max(math.ceil(num_tokens / self.tokens_per_step - 1e-9), 1)
