"""The router's settings. `kvferry check` imports this module, so it imports nothing heavy."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    SecretStr,
    TypeAdapter,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from kvferry_router.record import Connector, EngineUrl, Port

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
SecondsOrOff = Annotated[float, BeforeValidator(_seconds), Field(ge=0, allow_inf_nan=False)]


def _ttft_target(value: object) -> object:
    if isinstance(value, str) and (match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*[xX]\s*", value)):
        if float(match[1]) < 1:
            raise ValueError(f"{value!r} is less than a lone cold prefill; write 1x or more")
        return f"{match[1]}x"
    return TypeAdapter(Seconds).validate_python(value)


# Seconds, or a multiple such as "3x".
TtftTarget = Annotated[float | str, BeforeValidator(_ttft_target)]
Urls = Annotated[list[EngineUrl], NoDecode, BeforeValidator(_words)]


class RouterOptions(BaseModel):
    """The keys under `router:` in a topology. Each is also the variable `KVFERRY_<KEY>`."""

    model_config = ConfigDict(extra="forbid")

    host: str = Field("127.0.0.1", description="Address to listen on.")
    port: Port = Field(8000, description="Port to listen on.")
    auth: Literal["auto", "none"] = Field(
        "auto", description="Off loopback, `auto` makes up an API key if none is given."
    )
    tls_cert: Path | None = Field(None, description="Certificate chain (PEM); turns TLS on.")
    tls_key: Path | None = Field(None, description="Private key (PEM), if not in `tls_cert`.")
    grpc_port: Port | None = Field(None, description="Port of the gRPC service; off if unset.")
    discovery_port: Port | None = Field(None, description="Port for MoRIIO's registrations.")
    state_file: Path | None = Field(None, description="Keeps the engine list over a restart.")

    ttft_slo: TtftTarget | None = Field(None, description="As 5s, or 3x a lone cold prefill.")
    tpot_slo: Seconds | None = Field(None, description="Mean time for each output token.")
    local_prefill: Literal["auto", "never"] = Field("auto", description="Prefill on D if it pays.")
    canary_interval: SecondsOrOff | None = Field(
        None, description="Time between canaries; 0 is off. If unset, their budget decides."
    )

    max_body: ByteSize = Field(ByteSize(128 << 20), gt=0, description="Largest request body.")
    max_buffered: ByteSize = Field(ByteSize(4 << 30), gt=0, description="All bodies together.")
    max_active: int = Field(16384, ge=1, description="Requests at the engines at one time.")
    max_queue: int = Field(1024, ge=0, description="Requests that may wait in the router.")
    retries: int = Field(2, ge=0, le=10, description="Further attempts after a failed one.")
    resume: bool = Field(True, description="Continue a broken stream on another engine.")

    upload_timeout: Seconds = Field(10.0, description="Longest pause in a client's upload.")
    client_timeout: Seconds = Field(60.0, description="Longest a client may refuse to read.")
    queue_timeout: Seconds = Field(30.0, description="Longest wait in the router's queue.")
    connect_timeout: Seconds = Field(5.0, description="Time to connect to an engine.")
    prefill_timeout: Seconds = Field(600.0, description="Time for a prefill engine to answer.")
    first_token_timeout: Seconds = Field(300.0, description="Handoff to a stream's first token.")
    stall_timeout: Seconds = Field(120.0, description="Longest silence inside a stream.")
    reply_timeout: Seconds = Field(3600.0, description="Time for an answer that is not streamed.")
    shutdown_timeout: Seconds = Field(30.0, description="Time for requests to end on SIGTERM.")
    engine_keep_alive: Seconds = Field(4.0, description="Idle life of an engine connection.")
    lease: Seconds | None = Field(None, description="Prefill's lease, if not the connector's own.")

    probe_interval: Seconds = Field(2.0, description="Time between health probes of an engine.")
    probe_timeout: Seconds = Field(10.0, description="Time an engine has to answer a probe.")
    probe_failures: int = Field(3, ge=1, description="Missed probes that take an engine out.")
    warm_up_tokens: int = Field(
        0, ge=0, le=1 << 20, description="Prompt sent through each rank of a new engine; 0 is off."
    )
    warm_up_timeout: Seconds = Field(1800.0, description="Time for each leg of a warm-up.")

    @property
    def ttft_target(self) -> tuple[float | None, float | None]:
        """In seconds, or else as a multiple of a lone cold prefill."""
        target = self.ttft_slo
        return (None, float(target[:-1])) if isinstance(target, str) else (target, None)

    @model_validator(mode="after")
    def _key_has_certificate(self) -> Self:
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key is set without tls_cert; give both")
        return self


class Settings(RouterOptions, BaseSettings):
    """The options, with the secrets and the engines to start with."""

    model_config = SettingsConfigDict(env_prefix="KVFERRY_", env_ignore_empty=True, extra="forbid")

    api_key: SecretStr | None = Field(None, description="Clients' keys, separated by commas.")
    control_token: SecretStr | None = Field(None, description="Token of the control API.")
    engine_api_key: SecretStr | None = Field(None, description="The engines' own --api-key.")
    hold: bool = Field(False, description="Serve only callers that have the control token.")
    kubernetes_selector: str | None = Field(None, description="Follow the pods with these labels.")
    prefill: Urls = []
    decode: Urls = []
    aggregated: Urls = []
    connector: Connector = "nixl"

    @model_validator(mode="after")
    def _pools_fit_together(self) -> Self:
        urls = [*self.prefill, *self.decode, *self.aggregated]
        if repeated := [url for url in urls if urls.count(url) > 1]:
            raise ValueError(f"{repeated[0]} is given twice; an engine has one role")
        if bool(self.prefill) != bool(self.decode) and not (
            self.control_token or self.discovery_port
        ):
            raise ValueError("give both prefill and decode engines, or aggregated ones")
        if self.connector == "moriio" and self.prefill and not self.discovery_port:
            raise ValueError(
                "MoRIIO's write mode needs each engine's side channel; set discovery_port to the "
                "engines' proxy_ping_port, or add them through the control API"
            )
        return self
