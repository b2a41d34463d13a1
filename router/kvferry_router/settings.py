"""The router's settings. `kvferry check` imports this module, so it imports nothing heavy."""

import re
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, SecretStr
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from kvferry_router.record import Connector, EngineUrl

_UNITS_S = {"": 1.0, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}


def _seconds(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("write a duration such as 500ms, 30s, 10m or 1h")
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?(?:e-?\d+)?|\.\d+)\s*(ms|s|m|h|)\s*", value)
    if match is None:
        raise ValueError(f"{value!r} is not a duration; write it as 500ms, 30s, 10m or 1h")
    return float(match[1]) * _UNITS_S[match[2]]


def _words(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0, allow_inf_nan=False)]
Urls = Annotated[list[EngineUrl], NoDecode, BeforeValidator(_words)]


class RouterOptions(BaseModel):
    """The keys under `router:` in a topology. Each is also the variable `KVFERRY_<KEY>`."""

    model_config = ConfigDict(extra="forbid")

    host: str = Field("127.0.0.1", description="Address to listen on.")
    port: int = Field(8000, ge=1, le=65535, description="Port to listen on.")
    auth: Literal["auto", "none"] = Field(
        "auto", description="`auto` needs an API key off loopback; `none` never asks for one."
    )
    max_body: ByteSize = Field(ByteSize(128 << 20), gt=0, description="Largest request body.")
    probe_interval: Seconds = Field(2.0, description="Time between health probes of an engine.")
    probe_timeout: Seconds = Field(10.0, description="Time an engine has to answer a probe.")
    probe_failures: int = Field(3, ge=1, description="Missed probes that take an engine out.")


class Settings(RouterOptions, BaseSettings):
    """The options, with the secrets and the engines to start with."""

    model_config = SettingsConfigDict(env_prefix="KVFERRY_", env_ignore_empty=True, extra="forbid")

    api_key: SecretStr | None = Field(None, description="Clients' keys, separated by commas.")
    control_token: SecretStr | None = Field(None, description="Token of the control API.")
    engine_api_key: SecretStr | None = Field(None, description="The engines' own --api-key.")
    prefill: Urls = []
    decode: Urls = []
    aggregated: Urls = []
    connector: Connector = "nixl"
