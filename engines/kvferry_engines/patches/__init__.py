"""Patches for vLLM's source. Standard library only: this runs inside engine images."""

from collections.abc import Collection

from kvferry_engines.patches.patch import Patch

__all__ = ["PATCHES", "Patch", "select"]

_DSA = ("glm-dsa", "deepseek-v32")
_OLD = ("vllm-0.23.0", "vllm-0.24.0", "vllm-0.25.1", "vllm-0.26.0")
_MORIIO = ("moriio", "moriio-read")
PATCHES: dict[str, Patch] = {
    patch.id: patch
    for patch in (
        Patch("moriio-layer-offsets", "Offsets per cache", _DSA, _OLD[:1], (), _MORIIO),
        Patch("moriio-indexer-cache", "Write the indexer cache", _DSA, _OLD[:1], (), _MORIIO[:1]),
        Patch("moriio-abort-guard", "Survive an early abort", _DSA, _OLD, (), _MORIIO),
        Patch("rocm-sparse-metadata", "Key metadata by lengths", _DSA, _OLD[:3], ("rocm",)),
        Patch("rocm-invalid-token", "Invalid entries become -1", _DSA, (), ("rocm",)),
        Patch(
            "mtp-topk-scores",
            "Give the draft a score buffer",
            _DSA,
            ("b12x-df8ad3b",),
            traits=("dcp", "speculative"),
        ),
    )
}


def select(
    family: str, build: str, platform: str, connector: str | None, traits: Collection[str]
) -> list[Patch]:
    """The patches that `patches: auto` means for one pool. All of them are required."""
    return [p for p in PATCHES.values() if p.is_for(family, build, platform, connector, traits)]
