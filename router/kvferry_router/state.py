"""Keeps the list of engines in a file, for those that nobody registers a second time."""

import logging
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from kvferry_router.core.fleet import Fleet
from kvferry_router.errors import StartupError
from kvferry_router.record import EngineRecord

_log = logging.getLogger(__name__)


class _Saved(BaseModel):
    format: Literal[1]
    engines: dict[str, EngineRecord]
    draining: list[str]
    retired: list[tuple[str, str]]


def persist(fleet: Fleet, path: Path) -> None:
    """Restores the fleet from `path`, and saves it there after each change.

    The engines that the fleet already has came from the settings, which stay their only source.
    """
    configured = dict(fleet.engines)
    written = ""

    def save() -> None:
        nonlocal written
        engines = {n: e.declared for n, e in fleet.engines.items() if configured.get(n) is not e}
        draining = [name for name, engine in fleet.engines.items() if engine.is_draining]
        saved = _Saved(format=1, engines=engines, draining=draining, retired=list(fleet.retired))
        text = saved.model_dump_json(indent=2, exclude_unset=True)
        if text != written:
            draft = path.with_name(f"{path.name}.new")
            draft.write_text(text)
            draft.replace(path)
            written = text

    def save_or_warn() -> None:
        try:
            save()
        except OSError as error:
            _log.error("Cannot save the engines to %s: %s", path, error.strerror)

    try:
        if path.exists():
            _restore(fleet, _Saved.model_validate_json(path.read_bytes()))
        path.parent.mkdir(parents=True, exist_ok=True)
        save()
    except ValidationError:
        raise StartupError(
            f"{path} is not a router's state file of format 1; move it away"
        ) from None
    except OSError as error:
        raise StartupError(f"cannot use the state file {path}: {error.strerror}") from None
    fleet.listeners.append(save_or_warn)


def _restore(fleet: Fleet, saved: _Saved) -> None:
    fleet.retired = dict.fromkeys(saved.retired)
    for name, record in saved.engines.items():
        fleet.register(name, record)
    for name in fleet.engines.keys() & saved.draining:
        fleet.drain(fleet.engines[name])
