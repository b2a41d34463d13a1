"""The engine record: everything the router is told about one HTTP endpoint of an engine."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

Role = Literal["prefill", "decode", "aggregated"]
Connector = Literal["kvferry", "nixl", "nixl-push", "moriio", "moriio-read", "mooncake"]
Port = Annotated[int, Field(ge=1, le=65535)]
Host = Annotated[str, Field(pattern=r"^[A-Za-z0-9._:-]{1,253}$")]

# Names appear in reply headers, metric labels and control URLs.
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._:-]{0,127}$"
MAX_RANKS = 4096


def _origin(url: str) -> str:
    """`url` as `scheme://host:port`. A bare `host:port` and a trailing `/v1` are accepted."""
    url = url.strip()
    parts = urlsplit(url if "://" in url else f"http://{url}")
    is_plain = parts.path.rstrip("/") in ("", "/v1") and not (parts.query or parts.username)
    is_ascii = parts.netloc.isascii() and parts.netloc.isprintable() and " " not in parts.netloc
    if parts.scheme not in ("http", "https") or not (parts.hostname and is_plain and is_ascii):
        raise ValueError(f"{url!r} is not an engine's address; write it as http://HOST:PORT")
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    return f"{parts.scheme}://{host}:{parts.port or (443 if parts.scheme == 'https' else 80)}"


EngineUrl = Annotated[str, AfterValidator(_origin)]


class _Frozen(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Ranks(_Frozen):
    """The global DP ranks behind one URL: `count` of them from `first`, out of `total`."""

    first: int = Field(0, ge=0)
    count: int = Field(1, ge=1)
    total: int = Field(1, ge=1, le=MAX_RANKS)

    @model_validator(mode="after")
    def _fit(self) -> Self:
        if self.first + self.count > self.total:
            last = self.first + self.count - 1
            raise ValueError(f"ranks {self.first} to {last} do not fit in a total of {self.total}")
        return self


class SideChannel(_Frozen):
    """Where the connector listens. `port` is the base port; for MoRIIO, the handshake port."""

    host: Host
    port: Port
    notify_port: Port | None = None
    hosts: tuple[Host, ...] = Field((), description="MoRIIO: each node of the DP group, in order.")


class Dialect(_Frozen):
    """What decides the form of a handoff on the wire. No connector means the router's own."""

    connector: Connector | None = None
    vllm: str = Field("0.36.0", pattern=r"^v?\d+\.\d+")
    frontend: Literal["python", "rust"] = "python"

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.vllm)[:2]))


class EngineRecord(_Frozen):
    role: Role
    url: EngineUrl
    incarnation: str = Field("", max_length=256, description="Opaque, and new at each start.")
    engine_id: str | None = Field(None, description="The kv-transfer id, without `_dpN`.")
    ranks: Ranks = Ranks()
    tp: int = Field(1, ge=1)
    pp: int = Field(1, ge=1)
    max_batched_tokens: int | None = Field(None, ge=1, description="vLLM's max-num-batched-tokens.")
    side_channel: SideChannel | None = None
    dialect: Dialect = Dialect()
