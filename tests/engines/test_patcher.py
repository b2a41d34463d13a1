"""The patcher's promises, tried through its commands on released source."""

import errno
import json
import os
import py_compile
import shutil
import subprocess
import sys
import venv
from dataclasses import replace
from pathlib import Path

import pytest

import kvferry_engines
from kvferry_engines.patches import PATCHES, command, patcher, select
from tests.support.cli import kvferry
from tests.support.patching.fork import DECODER_FILE, DRAFT_FILE, write_fork
from tests.support.patching.releases import MORIIO, copy_release, snapshot

OFFSETS, INDEXER, ABORT, METADATA, SENTINEL, MTP = (
    "moriio-layer-offsets",
    "moriio-indexer-cache",
    "moriio-abort-guard",
    "rocm-sparse-metadata",
    "rocm-invalid-token",
    "mtp-topk-scores",
)
STOCK = [OFFSETS, INDEXER, ABORT, METADATA, SENTINEL]
MODULE = ["-m", "kvferry_engines.patches"]
ENGINE_FILE = f"{MORIIO}/moriio_engine.py"


@pytest.fixture
def vllm(tmp_path):
    return copy_release("0.23.0", tmp_path)


@pytest.fixture
def fork(tmp_path):
    return write_fork(tmp_path)


@pytest.fixture
def patch(capsys):
    """Runs the command, and gives its exit status and each patch's state."""

    def run(action, root, *ids, require=False):
        status = command.run(action, ids, root, require, as_json=True)
        run.report = json.loads(capsys.readouterr().out)["patches"]
        return status, {result["id"]: result["state"] for result in run.report}

    return run


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("version", "present"),
    [
        ("0.23.0", []),
        pytest.param("0.24.0", [OFFSETS, INDEXER], marks=pytest.mark.exhaustive),
        pytest.param("0.25.1", [OFFSETS, INDEXER], marks=pytest.mark.exhaustive),
        pytest.param("0.26.0", [OFFSETS, INDEXER, METADATA], marks=pytest.mark.exhaustive),
        ("0.36.0", [OFFSETS, INDEXER, ABORT, METADATA]),
    ],
)
def test_twice_equals_once_and_revert_restores_the_bytes(patch, tmp_path, version, present):
    vllm = copy_release(version, tmp_path)
    original = snapshot(vllm)

    def states(otherwise):
        stock = {name: "present" if name in present else otherwise for name in STOCK}
        return 0, stock | {MTP: "not applicable"}

    assert patch("status", vllm) == states("applicable")
    assert snapshot(vllm) == original
    assert patch("apply", vllm, *PATCHES) == states("applied")
    once = snapshot(vllm)
    assert once != original and once.keys() == original.keys()
    assert patch("apply", vllm, *PATCHES) == states("present")
    assert snapshot(vllm) == once
    assert patch("revert", vllm)[0] == 0
    assert snapshot(vllm) == original


def test_the_current_release_is_left_alone_unless_a_patch_is_named(patch, tmp_path):
    vllm = copy_release("0.36.0", tmp_path)
    original = snapshot(vllm)
    assert patch("apply", vllm)[0] == 0
    assert patch("apply", vllm, MTP, require=True) == (1, {MTP: "not applicable"})
    assert snapshot(vllm) == original


@pytest.mark.parametrize(
    ("name", "moved"), [(name, moved) for name in PATCHES for moved in PATCHES[name].edits]
)
def test_any_one_moved_anchor_changes_nothing(patch, tmp_path, name, moved):
    root = write_fork(tmp_path) if name == MTP else copy_release("0.23.0", tmp_path)
    for needed in PATCHES[name].needs:
        patch("apply", root, needed)
    line = moved.anchor.strip().splitlines()[0]
    edit(root / moved.place.file, f" {line}\n", f" {line}  # reworked\n")
    before = snapshot(root)
    status, states = patch("apply", root, name, require=True)
    assert (status, states[name]) == (1, "not applicable")
    assert f"{moved.place} has no anchor" in patch.report[-1]["detail"]
    assert snapshot(root) == before


def test_an_anchor_that_occurs_twice_changes_nothing(patch, fork):
    call = "        self.mtp_block = DeepseekV2DecoderLayer(\n"
    edit(fork / DRAFT_FILE, call, f"{call}        )\n{call}")
    before = snapshot(fork)
    assert patch("apply", fork, MTP) == (0, {MTP: "not applicable"})
    assert snapshot(fork) == before


def test_the_draft_is_left_alone_if_its_decoder_takes_no_scores(patch, fork):
    edit(fork / DECODER_FILE, "topk_scores_buffer", "unrelated")
    assert patch("apply", fork, MTP, require=True) == (1, {MTP: "not applicable"})


def test_a_fork_that_fixed_its_draft_has_the_patch_present(patch, fork):
    argument = "            topk_indices_buffer=topk_indices_buffer,\n"
    edit(fork / DRAFT_FILE, argument, f"{argument}            topk_scores_buffer=None,\n")
    assert patch("apply", fork, MTP, require=True) == (0, {MTP: "present"})


def test_a_patch_comes_and_goes_with_the_one_it_needs(patch, vllm):
    original = snapshot(vllm)
    assert patch("apply", vllm, INDEXER) == (0, {OFFSETS: "applied", INDEXER: "applied"})
    assert patch("revert", vllm, OFFSETS) == (0, {OFFSETS: "reverted", INDEXER: "reverted"})
    assert snapshot(vllm) == original
    (vllm / ENGINE_FILE).write_text(
        original[ENGINE_FILE].decode().replace("_prepare_transfer_plan", "_plan")
    )
    assert patch("apply", vllm, INDEXER)[1][INDEXER] == "not applicable"


def test_a_patch_edited_by_hand_is_neither_trusted_nor_torn_out(patch, vllm):
    patch("apply", vllm, INDEXER)
    edit(vllm / MORIIO / "moriio_connector.py", "sent.add(layer_name)", "pass")
    before = snapshot(vllm)
    assert patch("apply", vllm, INDEXER) == (1, {OFFSETS: "present", INDEXER: "failed"})
    assert patch("revert", vllm, OFFSETS) == (1, {OFFSETS: "failed", INDEXER: "failed"})
    assert snapshot(vllm) == before


def test_an_edit_that_does_not_compile_changes_nothing(vllm):
    *sound, last = PATCHES[OFFSETS].edits
    broken = replace(PATCHES[OFFSETS], edits=(*sound, replace(last, replacement="break")))
    before = snapshot(vllm)
    [result] = patcher.apply(vllm, [broken])
    assert result.state == "failed" and "moriio_engine.py does not compile" in result.detail
    assert snapshot(vllm) == before


def test_a_failure_at_the_second_file_restores_the_first(patch, vllm, monkeypatch):
    def busy_engine_file(path, target):
        if target.name == "moriio_engine.py":
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        os.rename(path, target)  # noqa: PTH104

    before = snapshot(vllm)
    monkeypatch.setattr(Path, "replace", busy_engine_file)
    assert patch("apply", vllm, OFFSETS) == (1, {OFFSETS: "failed"})
    assert snapshot(vllm) == before


def test_a_run_killed_between_two_files_is_finished_by_the_next(patch, vllm):
    original = snapshot(vllm)
    patch("apply", vllm, OFFSETS)
    patched = snapshot(vllm)
    (vllm / ENGINE_FILE).write_bytes(original[ENGINE_FILE])
    assert patch("status", vllm, OFFSETS, require=True) == (1, {OFFSETS: "applicable"})
    assert patch("apply", vllm, OFFSETS) == (0, {OFFSETS: "applied"})
    assert snapshot(vllm) == patched


@pytest.mark.parametrize(
    "saved",
    [lambda text: text.replace(b"\n", b"\r\n"), lambda text: b"\xef\xbb\xbf" + text, bytes.rstrip],
    ids=["CRLF", "byte order mark", "no last newline"],
)
def test_source_keeps_the_form_it_was_saved_in(patch, fork, tmp_path, saved):
    plain = write_fork(tmp_path / "plain")
    original = saved((fork / DRAFT_FILE).read_bytes())
    (fork / DRAFT_FILE).write_bytes(original)
    for root in (plain, fork):
        assert patch("apply", root, MTP) == (0, {MTP: "applied"})
    assert (fork / DRAFT_FILE).read_bytes() == saved((plain / DRAFT_FILE).read_bytes())
    patch("revert", fork, MTP)
    assert (fork / DRAFT_FILE).read_bytes() == original


def test_the_mode_stays_the_bytecode_goes_and_a_linked_cache_is_spared(patch, fork, tmp_path):
    draft, cached = fork / DRAFT_FILE, tmp_path / "in-the-package-cache.py"
    original = draft.read_bytes()
    draft.chmod(0o664)
    cached.hardlink_to(draft)
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    bytecode = Path(py_compile.compile(draft, invalidation_mode=unchecked))
    patch("apply", fork, MTP)
    assert draft.stat().st_mode & 0o777 == 0o664
    assert not bytecode.exists()
    assert cached.read_bytes() == original


def test_engines_that_start_together_patch_once_between_them(patch, vllm, tmp_path):
    alone = copy_release("0.23.0", tmp_path / "alone")
    patch("apply", alone, *STOCK)
    engines = [
        subprocess.Popen(
            [sys.executable, *MODULE, "apply", "--root", vllm, "--require", name],
            stdout=subprocess.PIPE,
            text=True,
        )
        for name in STOCK * 2
    ]
    lines = "".join(engine.communicate()[0] for engine in engines)
    assert [engine.returncode for engine in engines] == [0] * len(engines)
    assert [lines.count(f"{name}: applied") for name in STOCK] == [1] * len(STOCK)
    assert snapshot(vllm) == snapshot(alone)


def test_a_bare_environment_patches_its_own_vllm_without_importing_it(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    packages = next((tmp_path / "bare").glob("lib/*/site-packages"))
    shutil.copytree(Path(kvferry_engines.__file__).parent, packages / "kvferry_engines")
    apply = [tmp_path / "bare/bin/python", "-I", *MODULE, "apply", "--require", MTP]
    without = subprocess.run(apply, capture_output=True, text=True)
    assert without.returncode == 2 and "this Python has no vLLM" in without.stderr
    write_fork(packages)
    done = subprocess.run(apply, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{MTP}: applied (deepseek_mtp.py)\n")


def test_a_read_only_image_is_told_to_bake_and_a_baked_one_starts(patch, vllm):
    patch("apply", vllm, ABORT)
    before = snapshot(vllm)
    for path in (vllm, *vllm.rglob("*")):
        path.chmod(0o555)
    obey_modes = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    apply = [*obey_modes, sys.executable, *MODULE, "apply", "--root", vllm, "--require"]
    baked = subprocess.run([*apply, ABORT], capture_output=True, text=True)
    unbaked = subprocess.run([*apply, OFFSETS], capture_output=True, text=True)
    assert (baked.returncode, baked.stdout) == (0, f"{ABORT}: present (applied earlier)\n")
    assert unbaked.returncode == 1
    assert "Bake the patches" in unbaked.stdout and "--to image" in unbaked.stdout
    assert snapshot(vllm) == before


def test_the_diff_is_what_apply_does_both_before_and_after(patch, vllm, tmp_path):
    by_hand = copy_release("0.23.0", tmp_path / "by-hand")
    shown = kvferry("patch", "diff", "--root", vllm).stdout
    subprocess.run(["git", "apply"], input=shown, text=True, cwd=by_hand.parent, check=True)
    patch("apply", vllm, *STOCK)
    assert snapshot(by_hand) == snapshot(vllm)
    assert kvferry("patch", "diff", "--root", vllm).stdout == shown


def test_kvferry_patch_lists_reports_applies_and_reverts(fork):
    listed = json.loads(kvferry("patch", "list", "--json").stdout)
    assert [entry["id"] for entry in listed] == list(PATCHES)
    assert f"{MTP}: applicable" in kvferry("patch", "--root", fork.parent).stdout
    assert kvferry("patch", "apply", "--require", MTP, "--root", fork).returncode == 0
    assert kvferry("patch", "apply", "--require", MTP, ABORT, "--root", fork).returncode == 1
    assert kvferry("patch", "revert", MTP, "--root", fork).stdout == f"{MTP}: reverted\n"


@pytest.mark.parametrize(
    ("action", "ids", "require", "message"),
    [
        ("aply", [], False, "Did you mean `apply`?"),
        ("apply", ["mtp-topk-score"], False, f"Did you mean `{MTP}`?"),
        ("apply", [], True, "--require goes with"),
        ("revert", [MTP], True, "--require goes with"),
        ("status", [], False, "is not a vllm package"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(tmp_path, capsys, action, ids, require, message):
    assert command.run(action, ids, tmp_path, require, as_json=False) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("pool", "expected"),
    [
        ("glm-dsa vllm-0.23.0 rocm moriio ep dp", [OFFSETS, INDEXER, ABORT, METADATA]),
        ("deepseek-v32 vllm-0.23.0 rocm moriio-read", [OFFSETS, ABORT, METADATA]),
        ("deepseek-v3 vllm-0.23.0 rocm moriio", [ABORT]),
        ("glm-dsa vllm-0.25.1 rocm moriio", [METADATA]),
        ("glm-dsa vllm-0.26.0 rocm moriio-read", [ABORT]),
        ("glm-dsa vllm-0.23.0 cuda nixl", []),
        ("glm-dsa vllm-0.36.0 rocm moriio", []),
        ("glm-dsa mad-pr176 rocm moriio", []),
        ("glm-dsa unknown rocm moriio", []),
        ("glm-dsa b12x-df8ad3b cuda nixl dcp speculative", [MTP]),
        ("glm-dsa b12x-df8ad3b cuda nixl dcp", []),
        ("glm-dsa b12x-df8ad3b-mtpdcpfix cuda nixl dcp speculative", []),
    ],
)
def test_a_pool_gets_only_the_patches_that_it_needs(pool, expected):
    family, build, platform, connector, *traits = pool.split()
    assert [p.id for p in select(family, build, platform, connector, traits)] == expected


def test_the_manual_names_every_patch():
    manual = (Path(__file__).parents[2] / "docs/patches.md").read_text()
    assert [name for name in PATCHES if f"| `{name}` |" not in manual] == []
