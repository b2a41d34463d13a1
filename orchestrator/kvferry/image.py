"""Writes a Dockerfile for the topology's model, with its patches, and one for the router."""

import json
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from kvferry.files.image import Image, Source
from kvferry.findings import Finding, InvalidInput
from kvferry.setup.types import Setup
from kvferry_deploy import carrier

ROUTER_BASE = "python:3.15-slim"
CARRIER = f"/opt/kvferry/{carrier.FILE_NAME}"
PIP = ("python3", "-m", "pip")


def render(setup: Setup, out: Path) -> list[Path]:
    if setup.image is None or setup.image.origin is None:
        cause = f"the build {setup.build.name} has no image to start from on {setup.hardware.name}."
        raise InvalidInput(Finding(setup.at("image"), cause, "give an `image`.", rule="build"))
    files = {
        f"Dockerfile.{setup.model.slug}": _engine(setup, setup.image),
        "Dockerfile.router": _router(),
        carrier.FILE_NAME: [carrier.script()],
    }
    out.mkdir(parents=True, exist_ok=True)
    for name, lines in files.items():
        (out / name).write_text("\n".join(lines) + "\n")
    return [out / name for name in files]


def _engine(setup: Setup, image: Image) -> Iterator[str]:
    file, slug = f"Dockerfile.{setup.model.slug}", setup.model.slug
    tag = setup.image_name if image.base else f"kvferry-{slug}:{setup.build.name}"
    yield f"# docker build -f {file} -t {tag} ."
    if not image.base:
        yield f"# Then put these in the topology: image: {tag}, build: {setup.build.name}"
    yield f"FROM {image.origin}"
    yield "ENTRYPOINT []"
    if image.apt:
        yield _run("apt-get", "update")
        yield _run("apt-get", "install", "--yes", "--no-install-recommends", "--", *image.apt)
    if image.pip:
        yield _run(*PIP, "install", "--no-cache-dir", "--", *image.pip)
    arch = setup.hardware.arch
    env = [f"{name}={value.replace('{arch}', arch)}" for name, value in image.env.items() if value]
    for source in image.sources:
        yield from _build(source, env)
    yield f"COPY {carrier.FILE_NAME} {CARRIER}"
    if ids := dict.fromkeys(i for pool in setup.pools.values() for i in setup.patches(pool)):
        yield _run("python3", CARRIER, "kvferry_engines.patches", "apply", "--require", *ids)


def _build(source: Source, env: list[str]) -> Iterator[str]:
    folder = "/src/" + re.sub(r"\W+", "-", Path(source.repository).stem)
    yield _run("git", "clone", "--filter=blob:none", "--", source.repository, folder)
    yield _run("git", "-C", folder, "checkout", source.commit)
    yield _run("git", "-C", folder, "submodule", "update", "--init", "--recursive")
    if source.replaces:
        yield _run(*PIP, "uninstall", "--yes", "--", *source.replaces)
    # Without --no-deps, pip would replace the base image's torch with one for another platform.
    options = [] if source.isolated else ["--no-build-isolation", "--no-deps"]
    yield _run("env", *env, *PIP, "install", "--no-cache-dir", *options, folder)


def _router() -> Iterator[str]:
    requirements = [line for line in metadata.requires("kvferry") or () if "extra ==" not in line]
    yield "# docker build -f Dockerfile.router -t kvferry-router ."
    yield f"FROM {ROUTER_BASE}"
    yield _run(*PIP, "install", "--no-cache-dir", *requirements)
    yield f"COPY {carrier.FILE_NAME} {CARRIER}"
    yield _run("useradd", "--create-home", "--uid", "10001", "kvferry")
    yield "USER 10001"
    yield "ENV KVFERRY_HOST=0.0.0.0"
    yield "EXPOSE 8000"
    yield f"CMD {json.dumps(['python3', CARRIER, 'kvferry_router'])}"


def _run(*words: str) -> str:
    """In JSON form no shell reads the words, so text stays text."""
    return f"RUN {json.dumps(words)}"
