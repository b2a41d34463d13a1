"""The patch command, behind both `kvferry patch` and `python -m kvferry_engines.patches`."""

import difflib
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from kvferry_engines.patches import PATCHES, Patch, patcher
from kvferry_engines.patches.patcher import Result, State
from kvferry_engines.patches.tree import NoVllm, locate

ACTIONS = {
    "status": patcher.status,
    "apply": patcher.apply,
    "diff": patcher.diff,
    "revert": patcher.revert,
}
_LISTED = ("id", "summary", "families", "builds", "platforms", "connectors", "traits", "files")


class WrongCall(Exception):
    pass


def run(action: str, ids: Sequence[str], root: Path | None, require: bool, as_json: bool) -> int:
    """Returns the exit status."""
    try:
        _check_call(action, ids, require)
        if action == "list":
            _print_list([PATCHES[name] for name in ids or PATCHES], as_json)
            return 0
        package = locate(root)
        results = ACTIONS[action](package, _chosen(action, ids))
    except (WrongCall, NoVllm, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, OSError) else 2
    unmet = [result.id for result in results if require and not result.is_in_effect]
    is_ok = not unmet and all(result.state is not State.FAILED for result in results)
    if as_json:
        patches = [_result_json(result, action) for result in results]
        print(json.dumps({"ok": is_ok, "root": str(package), "patches": patches}, indent=2))
    else:
        _print_results(results, action)
    if unmet:
        print(f"error: {package} lacks required patches: {', '.join(unmet)}", file=sys.stderr)
    return 0 if is_ok else 1


def _check_call(action: str, ids: Sequence[str], require: bool) -> None:
    _check_name(action, "action", ["list", *ACTIONS])
    for name in ids:
        _check_name(name, "patch", list(PATCHES))
    if require and (not ids or action not in ("apply", "status")):
        raise WrongCall("--require goes with `apply` or `status`, and the ids of the patches.")


def _check_name(name: str, kind: str, known: list[str]) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean `{close[0]}`?" if close else f"Choose from {', '.join(known)}."
        raise WrongCall(f"there is no {kind} `{name}`. {hint}")


def _chosen(action: str, ids: Sequence[str]) -> list[Patch]:
    """In the order of `PATCHES`, where a patch follows what it needs."""
    patches = list(PATCHES.values())
    names = set(ids) or {p.id for p in patches if p.is_automatic or action != "apply"}
    if action == "revert":
        for patch in patches:
            if names.intersection(patch.needs):
                names.add(patch.id)
    else:
        for patch in reversed(patches):
            if patch.id in names:
                names.update(patch.needs)
    return [patch for patch in patches if patch.id in names]


def _print_list(patches: list[Patch], as_json: bool) -> None:
    if as_json:
        print(json.dumps([{key: getattr(p, key) for key in _LISTED} for p in patches], indent=2))
        return
    for patch in patches:
        print(f"{patch.id}\n  {patch.summary}\n  models: {', '.join(patch.families)}")
        print(f"  builds: {', '.join(patch.builds) or 'none; applied only when named'}")


def _result_json(result: Result, action: str) -> dict[str, str]:
    fields = {"id": result.id, "state": result.state, "detail": result.detail}
    return fields | {"diff": result.diff} if action == "diff" else fields


def _print_results(results: list[Result], action: str) -> None:
    for result in results:
        line = f"{result.id}: {result.state}" + (f" ({result.detail})" if result.detail else "")
        if result.state is State.APPLICABLE and not PATCHES[result.id].is_automatic:
            line += "; no known build needs it"
        # A diff has standard output to itself, so that `patch -p1` can read it.
        print(line, file=sys.stderr if action == "diff" else sys.stdout, flush=True)
        if action == "diff":
            print(result.diff, end="", flush=True)
