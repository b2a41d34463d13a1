"""Works out which engine build a topology runs."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from kvferry import catalog
from kvferry.catalog.entries import Build, Platform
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
    if topology.image is None:
        return builds[platform.build]
    image = topology.image.partition("@")[0]
    for build in builds.values():
        if any(fnmatchcase(image, f"{host}{p}") for p in build.images for host in ("", "*/")):
            return build
    return _unknown(image, builds[platform.build])


def _unknown(image: str, default: Build) -> Build:
    """Assume nothing but the version in the tag, and offer only vLLM's own connectors."""
    tag = re.search(r":v?(0\.\d+\.\d+)[^/]*$", image)
    connectors = {p: [c for c in cs if c != "kvferry"] for p, cs in default.connectors.items()}
    build = Build(vllm=tag[1] if tag else default.vllm, connectors=connectors)
    build._name = UNKNOWN
    return build
