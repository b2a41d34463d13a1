"""Works out which engine build a topology runs."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from kvferry import catalog
from kvferry.catalog.entries import Build, Platform, Variant
from kvferry.files.document import Document
from kvferry.files.topology import Topology
from kvferry.findings import Finding, InvalidInput, shown, suggest

UNKNOWN = "unknown"


def resolve_build(
    topology: Topology, platform: Platform, builds: Mapping[str, Build], document: Document
) -> Build:
    if topology.build:
        if build := catalog.find(builds, topology.build):
            return build
        cause = f"the build {shown(topology.build)} is not in the catalog."
        fix = suggest(topology.build, builds)
        raise InvalidInput(Finding(document.at("build"), cause, fix, rule="catalog"))
    if topology.image is None or topology.image.origin is None:
        return builds[platform.build]
    image = topology.image.origin.partition("@")[0]
    exact = (b for b in builds.values() if _is_one_of(image, _images(b)))
    flavours = (b for b in builds.values() if _is_one_of(image, [f"{i}-*" for i in _images(b)]))
    return next(exact, None) or next(flavours, None) or _unknown(image, builds[platform.build])


def _images(build: Build) -> list[str]:
    variants = build.platforms.values()
    names = [variant.image.name for variant in variants if variant.image and variant.image.name]
    return names + [pattern for variant in variants for pattern in variant.other_images]


def _is_one_of(image: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(image, registry + p) for p in patterns for registry in ("", "*/"))


def _unknown(image: str, default: Build) -> Build:
    """Assume nothing but the version in the tag, and offer only vLLM's own connectors."""
    tag = re.search(r":v?(0\.\d+\.\d+)[^/]*$", image)
    platforms = {
        name: Variant(connectors=[c for c in variant.connectors if c != "kvferry"])
        for name, variant in default.platforms.items()
    }
    build = Build(vllm=tag[1] if tag else default.vllm, platforms=platforms)
    build._name = UNKNOWN
    return build
