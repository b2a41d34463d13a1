"""Patches for vLLM's source. Standard library only: this runs inside engine images."""

from collections.abc import Collection

from kvferry_engines.patches import moriio, mtp, rocm
from kvferry_engines.patches.patch import Patch

__all__ = ["PATCHES", "Patch", "select"]

# A patch stands after those that it needs.
PATCHES: dict[str, Patch] = {
    patch.id: patch
    for patch in (
        moriio.LAYER_OFFSETS,
        moriio.INDEXER_CACHE,
        moriio.ABORT_GUARD,
        rocm.SPARSE_METADATA,
        rocm.INVALID_TOKEN,
        mtp.TOPK_SCORES,
    )
}


def select(
    family: str, build: str, platform: str, connector: str | None, traits: Collection[str]
) -> list[Patch]:
    """The patches that `patches: auto` means for one pool. All of them are required."""
    return [p for p in PATCHES.values() if p.is_for(family, build, platform, connector, traits)]
