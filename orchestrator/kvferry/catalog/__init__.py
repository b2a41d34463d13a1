"""What kvferry knows about models, hardware and engine builds, as data that users can extend."""

import os
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from kvferry.catalog.entries import Catalog, Entry
from kvferry.files import document, schema
from kvferry.findings import Finding, InvalidInput, Location, shown, suggest

DATA = Path(__file__).parent / "data"


def load(extensions: Iterable[Path] = ()) -> Catalog:
    """The shipped catalog, then `KVFERRY_CATALOG`, then `extensions`. A later entry wins."""
    listed = [Path(p) for p in os.environ.get("KVFERRY_CATALOG", "").split(os.pathsep) if p]
    catalog = _shipped().model_copy()
    for path in (*listed, *extensions):
        _extend(catalog, path)
    return catalog


def find[EntryT: Entry](entries: Mapping[str, EntryT], name: str) -> EntryT | None:
    wanted = name.lower()
    if exact := next((e for e in entries.values() if e.name.lower() == wanted), None):
        return exact
    return next((e for e in entries.values() if wanted in map(str.lower, e.other_names)), None)


@cache
def _shipped() -> Catalog:
    catalog = Catalog()
    _extend(catalog, DATA)
    return catalog


def _extend(catalog: Catalog, path: Path) -> None:
    if not path.exists():
        cause, fix = "this catalog file does not exist.", "correct `catalog` or KVFERRY_CATALOG."
        raise InvalidInput(Finding(Location(str(path)), cause, fix, rule="catalog"))
    parts = []
    for file in sorted(path.glob("*.y*ml")) if path.is_dir() else [path]:
        source = document.read(file)
        part = schema.validate(Catalog, source)
        for section in ("platforms", "hardware", "builds", "models"):
            entries = getattr(part, section)
            for name, entry in entries.items():
                entry._name = name
            setattr(catalog, section, getattr(catalog, section) | entries)
        for index, preset in enumerate(part.presets):
            preset._source = (source, ("presets", index))
        catalog.presets = catalog.presets + part.presets
        parts.append((source, part))
    for source, part in parts:
        _require_references(catalog, part, source)


def _require_references(catalog: Catalog, part: Catalog, source: document.Document) -> None:
    references: list[tuple[str, Entry, str, str, Mapping[str, Entry]]] = [
        *(
            ("hardware", h, "platform", h.platform, catalog.platforms)
            for h in part.hardware.values()
        ),
        *(("platforms", p, "build", p.build, catalog.builds) for p in part.platforms.values()),
    ]
    for section, entry, key, name, known in references:
        if name not in known:
            at, cause = source.at(section, entry.name, key), f"unknown {key} {shown(name)}."
            raise InvalidInput(Finding(at, cause, suggest(name, known), rule="catalog"))
