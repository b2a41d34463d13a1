"""Reads a topology and a site, and resolves every name in them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvferry import catalog
from kvferry.catalog.entries import Build, Catalog, Hardware, Subject
from kvferry.files import document, schema
from kvferry.files.document import Document
from kvferry.files.site import Site
from kvferry.files.topology import EngineOptions, Topology, default_name
from kvferry.findings import Finding, InvalidInput, shown, suggest
from kvferry.setup.build import resolve_build
from kvferry.setup.model import resolve_model
from kvferry.setup.pools import Layer, build_pool
from kvferry.setup.types import Setup
from kvferry_router.record import Connector


def read_site(path: Path) -> tuple[Site, Document]:
    """The site, with the paths that it gives relative to its own folder made absolute."""
    source = document.read(path)
    site = schema.validate(Site, source)
    folder = path.absolute().parent
    site.catalog = [str(folder / Path(entry).expanduser()) for entry in site.catalog]
    site.models = site.models and str(folder / Path(site.models).expanduser())
    return site, source


def resolve(
    source: Document, site: Site | None, site_source: Document | None, findings: list[Finding]
) -> Setup:
    """Adds to `findings` what still leaves a setup to check, and raises on the rest."""
    topology = schema.validate(Topology, source)
    known = catalog.load(map(Path, site.catalog if site else []))
    fatal = list(_pool_faults(topology, source))
    hardware = catalog.find(known.hardware, topology.hardware)
    if hardware is None:
        cause = f"the hardware {shown(topology.hardware)} is not in the catalog."
        fix = suggest(topology.hardware, known.hardware)
        fatal.append(Finding(source.at("hardware"), cause, fix, rule="catalog"))
    with _collecting(fatal):
        needs_weights = hardware is None or hardware.platform != "sim"
        model = resolve_model(topology.model, known.models, site, source.at("model"), needs_weights)
    if hardware is None or fatal:
        raise InvalidInput(*fatal)
    platform = known.platforms[hardware.platform]
    build = resolve_build(topology, platform, known.builds, source)
    connector = _connector(topology, hardware, build, source)
    path = Path(source.file)
    setup = Setup(
        name=topology.name or default_name(path),
        source=path.resolve(),
        topology=topology,
        document=source,
        site=site,
        site_document=site_source,
        model=model,
        hardware=hardware,
        platform=platform,
        build=build,
        connector=connector,
        pools={},
    )
    _add_pools(setup, known, findings)
    return setup


@contextmanager
def _collecting(findings: list[Finding]) -> Iterator[None]:
    try:
        yield
    except InvalidInput as invalid:
        findings.extend(invalid.findings)


def _pool_faults(topology: Topology, source: Document) -> Iterator[Finding]:
    roles = list(topology.pools)
    if roles not in (["prefill", "decode"], ["aggregated"]):
        yield Finding(
            source.at(roles[-1]) if roles else source.at(),
            f"the pools are: {', '.join(roles) or 'none'}.",
            "give both `prefill` and `decode`, or only `aggregated`.",
            rule="schema",
        )


def _connector(
    topology: Topology, hardware: Hardware, build: Build, source: Document
) -> Connector | None:
    if hardware.platform not in build.platforms:
        cause = f"the build {build.name} does not run on {hardware.name} ({hardware.platform})."
        fix = f"choose a build for {hardware.platform}, or remove `build` and `image`."
        at = source.at("build" if topology.build else "image")
        raise InvalidInput(Finding(at, cause, fix, rule="catalog"))
    if "aggregated" in topology.pools:
        return None
    offered = build.platforms[hardware.platform].connectors
    if offered and topology.connector in (None, *offered):
        return topology.connector or offered[0]
    wanted = f"the connector {topology.connector}" if topology.connector else "a connector"
    cause = f"{wanted} is not available for the build {build.name} on {hardware.name}."
    fix = f"use one of: {', '.join(offered)}." if offered else "use one `aggregated` pool."
    raise InvalidInput(Finding(source.at("connector"), cause, fix, rule="catalog"))


def _add_pools(setup: Setup, known: Catalog, findings: list[Finding]) -> None:
    model, source = setup.model, setup.document
    facts: dict[Subject, list[str]] = {
        "platform": [setup.platform.name],
        "hardware": [setup.hardware.name],
        "arch": [setup.hardware.arch],
        "build": [setup.build.name],
        "image": [(setup.image and setup.image.origin) or ""],
        "model": [model.entry.name if model.entry else model.name],
        "family": [model.family],
        "connector": [setup.connector] if setup.connector else [],
    }
    shared = [Layer.read(setup.topology, source, (), findings)]
    if setup.site and setup.site_document:
        options = EngineOptions(env=setup.site.env)
        shared.insert(0, Layer.read(options, setup.site_document, (), findings))
    for role, spec in setup.topology.pools.items():
        layers = [*shared, Layer.read(spec, source, (role,), findings)]
        setup.pools[role] = build_pool(
            role, spec.replicas, layers, known.presets, facts, source, findings
        )
