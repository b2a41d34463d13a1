"""The keys of `kv_connector_extra_config`."""

from typing import Annotated, Any, Literal

import msgspec

SUPPORTED_VLLM_VERSIONS = ("0.36.0",)


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    transport: Literal["nixl", "mori"] = "nixl"
    nixl_backend: str = "UCX"
    mori_backend: Literal["rdma", "xgmi"] = "rdma"
    staging_mib: Annotated[int, msgspec.Meta(ge=1, le=4096)] = 192  # With the seals, 256 MiB.
    kv_lease_duration: Annotated[int, msgspec.Meta(ge=1)] = 30  # Seconds; vLLM's own key.


def parse(extra_config: dict[str, Any]) -> Settings:
    try:
        return msgspec.convert(extra_config, Settings, strict=False)
    except msgspec.ValidationError as error:
        keys = ", ".join(Settings.__struct_fields__)
        raise ValueError(f"kv_connector_extra_config: {error}. kvferry takes {keys}.") from None


def require_supported_vllm(version: str) -> None:
    if version.partition("+")[0] not in SUPPORTED_VLLM_VERSIONS:
        raise RuntimeError(
            f"kvferry's connector supports vLLM {', '.join(SUPPORTED_VLLM_VERSIONS)}, and this is "
            f"vLLM {version}. Use a supported image, or a stock connector (`connector: nixl`)."
        )
