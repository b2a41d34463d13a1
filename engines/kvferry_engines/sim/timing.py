"""How long simulated work takes."""

from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict


class Timing(BaseSettings):
    """Each field is also a variable: `KVFERRY_SIM_SPEED`, and so on.

    The defaults are published figures for one DP rank of GLM-5.2-FP8 on MI355X.
    """

    model_config = SettingsConfigDict(env_prefix="KVFERRY_SIM_", frozen=True)

    speed: float = Field(1.0, gt=0, description="Divides every duration; `inf` removes them.")
    prefill_base_s: float = Field(0.2, ge=0)
    prefill_token_s: float = Field(0.16e-3, ge=0)
    transfer_token_s: float = Field(1e-6, ge=0)
    decode_step_s: float = Field(0.033, ge=0)

    def prefill_s(self, num_uncached_tokens: int) -> float:
        return (self.prefill_base_s + self.prefill_token_s * num_uncached_tokens) / self.speed

    def transfer_s(self, num_tokens: int) -> float:
        return self.transfer_token_s * num_tokens / self.speed

    def step_s(self) -> float:
        return self.decode_step_s / self.speed
