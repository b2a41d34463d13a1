"""Layers a pool's flags and variables: catalog, then site, then topology, then the pool itself."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from kvferry.catalog.entries import Preset, Subject
from kvferry.files.document import Document, KeyPath
from kvferry.files.topology import EngineOptions
from kvferry.findings import Finding
from kvferry.flags import reading
from kvferry.flags.values import Setting, Settings
from kvferry.setup.types import Pool
from kvferry_router.record import Role


@dataclass(frozen=True)
class Layer:
    flags: Settings
    env: Settings

    @classmethod
    def read(
        cls, options: EngineOptions, document: Document, path: KeyPath, findings: list[Finding]
    ) -> Layer:
        env = {k: Setting(v, document.at(*path, "env", k)) for k, v in options.env.items()}
        return cls(reading.read(options, document, path, findings), Settings(env))


def build_pool(
    role: Role,
    replicas: int,
    layers: list[Layer],
    presets: list[Preset],
    facts: Mapping[Subject, list[str]],
    document: Document,
    findings: list[Finding],
) -> Pool:
    written = Pool(role, replicas, Settings(), Settings(), document.at(role))
    for layer in layers:
        _apply(written, layer, is_default=False)
    facts = {**facts, "role": [role], "tp": [str(written.tp)], "trait": written.traits}
    presets = [preset for preset in presets if preset.applies(facts)]
    cold_start_s = max((preset.cold_start or 0.0 for preset in presets), default=0.0)
    pool = replace(written, flags=Settings(), env=Settings(), cold_start_s=cold_start_s)
    for preset in presets:
        _apply(pool, Layer.read(preset, *preset.source, findings), is_default=True)
    for layer in layers:
        findings.extend(_valueless(layer, pool))
        _apply(pool, layer, is_default=False)
    return pool


def _apply(pool: Pool, layer: Layer, is_default: bool) -> None:
    for into, settings in ((pool.flags, layer.flags), (pool.env, layer.env)):
        for name, setting in settings.by_name.items():
            into.put(name, replace(setting, is_default=is_default))


def _valueless(layer: Layer, below: Pool) -> list[Finding]:
    """`flag:` with nothing after it takes a flag away. With none to take, it was meant as on."""
    return [
        Finding(
            setting.at,
            f"`{name}` has no value, and no earlier setting of it to take away.",
            "give it a value (true turns a switch on), or remove the line.",
            rule="flag",
        )
        for name, setting in layer.flags.by_name.items()
        if setting.value is None and name not in below.flags
    ]
