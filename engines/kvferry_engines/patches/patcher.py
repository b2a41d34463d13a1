"""Applying, reverting and inspecting patches. The source is the only record of what is applied."""

import contextlib
import difflib
import errno
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from kvferry_engines.patches import anchors
from kvferry_engines.patches.anchors import Mismatch
from kvferry_engines.patches.patch import Edit, Patch, Sign
from kvferry_engines.patches.tree import Tree, locked

Sources = dict[str, str]


class State(StrEnum):
    APPLICABLE = "applicable"
    APPLIED = "applied"
    PRESENT = "present"
    NOT_APPLICABLE = "not applicable"
    REVERTED = "reverted"
    UNCHANGED = "unchanged"
    FAILED = "failed"


@dataclass(frozen=True)
class Result:
    id: str
    state: State
    detail: str = ""
    diff: str = ""

    @property
    def is_in_effect(self) -> bool:
        return self.state in (State.APPLIED, State.PRESENT)


class Altered(Exception):
    """A patch's mark stands above lines that are not the patch's."""


def apply(root: Path, patches: Sequence[Patch]) -> list[Result]:
    """`patches` holds what each of them needs, ahead of it."""
    with locked(root) as tree:
        advice = "Bake the patches into an image: `kvferry render FILE --to image --out DIR`."
        return _save(tree, _stage_all(tree, patches), advice)


def revert(root: Path, patches: Sequence[Patch]) -> list[Result]:
    """`patches` holds what needs each of them, behind it."""
    results: list[Result] = []
    held_by: dict[str, str] = {}
    with locked(root) as tree:
        for patch in reversed(patches):
            if patch.id in held_by:
                result = Result(patch.id, State.FAILED, f"{held_by[patch.id]} still needs it")
            else:
                result = _attempt(_stage_revert, tree, patch)
            if result.state is State.FAILED:
                held_by |= dict.fromkeys(patch.needs, patch.id)
            results.append(result)
        return _save(tree, results, "Start from the unpatched image.")


def status(root: Path, patches: Sequence[Patch]) -> list[Result]:
    with locked(root) as tree:
        return [
            replace(result, state=State.APPLICABLE) if result.state is State.APPLIED else result
            for result in _stage_all(tree, patches)
        ]


def diff(root: Path, patches: Sequence[Patch]) -> list[Result]:
    """The status, and what each patch changes, whether it is applied already or not."""
    with locked(root) as tree:
        for patch in patches:
            _attempt(_stage_revert, tree, patch)
        changes = _stage_all(tree, patches)
    states = status(root, patches)
    return [replace(state, diff=change.diff) for state, change in zip(states, changes, strict=True)]


def _stage_all(tree: Tree, patches: Sequence[Patch]) -> list[Result]:
    results: list[Result] = []

    def stage(tree: Tree, patch: Patch) -> Result:
        return _stage_apply(tree, patch, [result.id for result in results if result.is_in_effect])

    for patch in patches:
        results.append(_attempt(stage, tree, patch))
    return results


def _attempt(step: Callable[[Tree, Patch], Result], tree: Tree, patch: Patch) -> Result:
    try:
        return step(tree, patch)
    except Mismatch as error:
        return Result(patch.id, State.NOT_APPLICABLE, str(error))
    except FileNotFoundError as error:
        return Result(patch.id, State.NOT_APPLICABLE, f"there is no {error.filename}")
    except SyntaxError as error:
        problem = f"{error.filename} does not compile: {error.msg} (line {error.lineno})"
        return Result(patch.id, State.FAILED, problem)
    except UnicodeDecodeError as error:
        return Result(patch.id, State.FAILED, f"one of its files is not UTF-8: {error}")
    except (Altered, OSError) as error:
        return Result(patch.id, State.FAILED, str(error))


def _stage_apply(tree: Tree, patch: Patch, in_effect: Collection[str]) -> Result:
    current = {file: tree.read(file) for file in patch.files}
    original = _without(patch, current)
    if original == current and patch.own_fix and all(_shows(tree, s) for s in patch.own_fix):
        return Result(patch.id, State.PRESENT, "this vLLM has its own fix")
    for needed in patch.needs:
        if needed not in in_effect:
            raise Mismatch(f"it needs {needed}")
    for sign in patch.relies_on:
        anchors.require(tree.read(sign.place.file), sign)
    patched = _with(patch, original)
    if patched == current:
        return Result(patch.id, State.PRESENT, "applied earlier")
    tree.stage(patched)
    names = ", ".join(Path(file).name for file in patch.files)
    return Result(patch.id, State.APPLIED, names, _unified(current, patched))


def _stage_revert(tree: Tree, patch: Patch) -> Result:
    current = {file: tree.read(file) for file in patch.files}
    original = _without(patch, current)
    if original == current:
        return Result(patch.id, State.UNCHANGED, "it was not applied")
    tree.stage(original)
    return Result(patch.id, State.REVERTED)


def _with(patch: Patch, sources: Sources) -> Sources:
    patched = dict(sources)
    for edit in patch.edits:
        file = edit.place.file
        patched[file] = anchors.swap(patched[file], edit.place, *_lines(patch, edit))
    return patched


def _without(patch: Patch, sources: Sources) -> Sources:
    """Undoes the edits that are there, so a run that was killed between two files is mended."""
    original = dict(sources)
    for edit in reversed(patch.edits):
        file = edit.place.file
        old, new = _lines(patch, edit)
        with contextlib.suppress(Mismatch):
            original[file] = anchors.swap(original[file], edit.place, new, old)
    for file, source in original.items():
        if _mark(patch) in source:
            raise Altered(
                f"the lines under `{_mark(patch)}` in {file} were edited, or written by another "
                "version of kvferry. Reinstall vLLM, or start from the unpatched image."
            )
    return original


def _lines(patch: Patch, edit: Edit) -> tuple[list[str], list[str]]:
    return anchors.block(edit.anchor), [_mark(patch), *anchors.block(edit.replacement)]


def _mark(patch: Patch) -> str:
    return f"# [kvferry patch {patch.id}]"


def _shows(tree: Tree, sign: Sign) -> bool:
    try:
        anchors.require(tree.read(sign.place.file), sign)
    except (Mismatch, FileNotFoundError):
        return False
    return True


def _unified(before: Sources, after: Sources) -> str:
    return "".join(
        line
        for file in before
        for line in difflib.unified_diff(
            before[file].splitlines(keepends=True),
            after[file].splitlines(keepends=True),
            f"a/vllm/{file}",
            f"b/vllm/{file}",
        )
    )


def _save(tree: Tree, results: list[Result], read_only_advice: str) -> list[Result]:
    try:
        tree.save()
    except OSError as error:
        problem = f"cannot write to {tree.root} ({error.strerror}), so nothing was changed."
        if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
            problem += f" {read_only_advice}"
        return [
            Result(result.id, State.FAILED, problem)
            if result.state in (State.APPLIED, State.REVERTED)
            else result
            for result in results
        ]
    return results
