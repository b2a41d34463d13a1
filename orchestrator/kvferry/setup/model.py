"""Works out which model a topology means, and where its weights are."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvferry import catalog
from kvferry.catalog.entries import Model
from kvferry.files.site import Site
from kvferry.findings import Finding, InvalidInput, Location, closest, shown
from kvferry.setup.types import ServedModel
from kvferry_engines import witness

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]{0,95}/[\w.-]{1,96}", re.ASCII)


def resolve_model(
    name: str, models: Mapping[str, Model], site: Site | None, at: Location, needs_weights: bool
) -> ServedModel:
    model = _locate(name, models, site, at, needs_weights)
    if model.entry:
        return replace(model, family=model.entry.family, weights_gb=model.entry.weights_gb)
    families = {
        e.config["model_type"]: e.family for e in models.values() if "model_type" in e.config
    }
    family = families.get(str(model.config.get("model_type")), "")
    return replace(model, family=family, weights_gb=_weights_gb(Path(model.path)))


def _weights_gb(folder: Path) -> float | None:
    files = folder.glob("*.safetensors") if folder.is_absolute() else ()
    return sum(file.stat().st_size for file in files if file.exists()) / 1e9 or None


def _locate(
    name: str, models: Mapping[str, Model], site: Site | None, at: Location, needs_weights: bool
) -> ServedModel:
    is_here = site is None or site.target == "local"
    folder = Path(at.file).parent / os.path.expanduser(name)  # noqa: PTH111 (never raises)
    is_path = name.startswith(("/", ".", "~"))
    if name.isprintable() and (is_path or os.path.isdir(folder)):  # noqa: PTH112 (never raises)
        entry = catalog.find(models, folder.name)
        return _in_folder(
            name, folder.resolve() if is_here else folder.absolute(), entry, is_here, at
        )
    entry = catalog.find(models, name)
    hub_id = entry.name if entry else name
    if own := witness.folder(hub_id):
        return _in_folder(name, own, entry, True, at)
    if site and site.models and needs_weights and re.fullmatch(r"[\w./-]{1,200}", hub_id):
        root = Path(site.models)
        places = [root / hub_id.rpartition("/")[2], root / hub_id]
        folder = next((place for place in places if is_here and place.is_dir()), places[0])
        return _in_folder(name, folder, entry, is_here, at)
    if entry or _HUB_ID.fullmatch(name) or (not needs_weights and re.fullmatch(r"\w[\w.-]*", name)):
        return ServedModel(name, hub_id, entry, entry.config if entry else _cached_config(name, at))
    match = closest(
        name, [n for model in models.values() for n in (model.name, *model.other_names)]
    )
    fix = f"did you mean `{match}`?" if match else "write a hub id, `owner/name`, or a folder."
    cause = f"the model {shown(name)} is not in the catalog, not a hub id and not a folder."
    raise InvalidInput(Finding(at, cause, fix, rule="model"))


def _in_folder(
    name: str, folder: Path, entry: Model | None, is_here: bool, at: Location
) -> ServedModel:
    if os.path.isfile(folder / "config.json"):  # noqa: PTH113 (never raises)
        return ServedModel(name, str(folder), entry, _read_config(folder / "config.json", at))
    if not is_here:
        return ServedModel(name, str(folder), entry, entry.config if entry else {})
    fault = "has no config.json" if os.path.isdir(folder) else "does not exist"  # noqa: PTH112
    fix = "correct the path or download the model. If it is on a cluster, pass that --site."
    raise InvalidInput(Finding(at, f"the model's folder {folder} {fault}.", fix, rule="model"))


def _cached_config(hub_id: str, at: Location) -> dict[str, Any]:
    """The config.json in the Hugging Face cache, if it is there. `check` asks no server."""
    home = Path(os.environ.get("HF_HOME") or Path.home() / ".cache/huggingface")
    hub = Path(os.environ.get("HF_HUB_CACHE") or home / "hub")
    repository = hub / f"models--{hub_id.replace('/', '--')}"
    try:
        config = repository / "snapshots" / (repository / "refs/main").read_text() / "config.json"
        return _read_config(config, at) if config.is_file() else {}
    except OSError:
        return {}


def _read_config(path: Path, at: Location) -> dict[str, Any]:
    try:
        config = dict(json.loads(path.read_bytes()))
        return config | dict(config.get("text_config") or {})
    except (OSError, ValueError, TypeError) as error:
        cause, fix = f"{path} cannot be read: {error}.", "download the model again."
        raise InvalidInput(Finding(at, cause, fix, rule="model")) from None
