"""Each defect shows in the released code, and is gone once its patch is applied."""

import itertools
import multiprocessing
import random

import pytest

from kvferry_engines.patches import PATCHES, patcher, select
from tests.support.patching.fork import write_fork
from tests.support.patching.releases import copy_release

pytest.importorskip("torch")
pytest.importorskip("triton")

from tests.support.patching import models, moriio

INDEXERS = ["0.indexer", "2.indexer"]
TOLD_AND_RIGHT = (True, [])


def releases(*versions):
    """Each wheel is over 250 MB, so CI takes only the oldest, which has every defect."""
    slow = [pytest.param(version, marks=pytest.mark.exhaustive) for version in versions[1:]]
    return pytest.mark.parametrize("version", [versions[0], *slow])


@pytest.fixture(scope="module")
def run():
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("TRITON_INTERPRET", "1")
        pool = multiprocessing.get_context("spawn").Pool(1)
    with pool:
        yield lambda probe, *args, **options: pool.apply_async(probe, args, options).get(200)


@pytest.fixture
def version():
    return "0.23.0"


@pytest.fixture
def vllm(version, tmp_path):
    return copy_release(version, tmp_path)


def apply(package, *ids):
    results = patcher.apply(package, [PATCHES[name] for name in ids])
    assert [result.state for result in results] == ["applied"] * len(ids)


@pytest.mark.parametrize("block_size", [1, 64])
def test_reading_moves_indexer_rows_at_their_own_size(run, vllm, block_size):
    assert run(moriio.hand_off, vllm, "read", block_size) == (True, INDEXERS)
    apply(vllm, "moriio-layer-offsets")
    assert run(moriio.hand_off, vllm, "read", block_size) == TOLD_AND_RIGHT


def test_writing_moves_indexer_rows_at_their_own_size(run, vllm):
    every_cache = list(moriio.ROW_BYTES)
    assert run(moriio.hand_off, vllm, "write", hooks=every_cache) == (True, INDEXERS)
    apply(vllm, "moriio-layer-offsets")
    assert run(moriio.hand_off, vllm, "write", hooks=every_cache) == TOLD_AND_RIGHT


@pytest.mark.parametrize(
    ("options", "before"),
    [
        pytest.param({}, (False, INDEXERS), id="one request"),
        pytest.param({"block_size": 64}, (False, INDEXERS), id="blocks of 64"),
        pytest.param(
            {"hooks": moriio.ATTENTION + ["2.attn"] * 2},
            (True, INDEXERS),
            id="a draft layer that runs three times",
        ),
        pytest.param({"hooks": []}, (False, list(moriio.ROW_BYTES)), id="a replayed graph"),
        pytest.param(
            {"num_requests": 2}, (False, ["0.attn", *INDEXERS]), id="two requests at the handshake"
        ),
    ],
)
def test_writing_sends_every_cache_before_it_tells_decode(run, vllm, options, before):
    apply(vllm, "moriio-layer-offsets")
    assert run(moriio.hand_off, vllm, "write", **options) == before
    patcher.apply(vllm, select("glm-dsa", "vllm-0.23.0", "rocm", "moriio", []))
    assert run(moriio.hand_off, vllm, "write", **options) == TOLD_AND_RIGHT


@pytest.mark.exhaustive
@pytest.mark.parametrize("version", ["0.24.0", "0.25.1", "0.26.0"])
@pytest.mark.parametrize("mode", ["read", "write"])
def test_releases_with_their_own_fix_move_every_cache(run, vllm, mode):
    assert run(moriio.hand_off, vllm, mode) == TOLD_AND_RIGHT


@releases("0.23.0", "0.24.0", "0.25.1", "0.26.0")
@pytest.mark.parametrize(("mode", "connector"), [("write", "moriio"), ("read", "moriio-read")])
def test_decode_survives_a_cancelled_request_with_no_peer(run, vllm, version, mode, connector):
    if PATCHES["moriio-abort-guard"] in select("glm-dsa", f"vllm-{version}", "rocm", connector, []):
        with pytest.raises(ValueError, match="Cannot parse peer"):
            run(moriio.cancel_while_waiting, vllm, mode, names_prefill=False)
        apply(vllm, "moriio-abort-guard")
        assert run(moriio.cancel_while_waiting, vllm, mode, names_prefill=True) == 1
    assert run(moriio.cancel_while_waiting, vllm, mode, names_prefill=False) == 0


@releases("0.23.0", "0.24.0", "0.25.1")
def test_attention_never_runs_on_the_plan_of_another_batch(run, vllm, version):
    chunks = [[(0, 6)], [(6, 6)]]
    reordered = [[(0, 6), (9, 1)], [(9, 1), (0, 6)]]
    requests = list(itertools.product([0, 2, 4, 9], [1, 4, 6]))
    draw = random.Random(0)
    mixed = [draw.choices(requests, k=2) for _ in range(200)]
    # 0.25.1 already keeps a prompt's later chunks off the planned kernel.
    assert run(models.plan_steps, vllm, chunks)[0] == ([] if version == "0.25.1" else [1])
    assert run(models.plan_steps, vllm, reordered)[0] == [1]
    apply(vllm, "rocm-sparse-metadata")
    assert run(models.plan_steps, vllm, chunks + reordered + mixed)[0] == []


def test_long_requests_still_decode_on_one_plan(run, vllm):
    apply(vllm, "rocm-sparse-metadata")
    steps = [[(10 + step, 1), (50 + step, 1)] for step in range(5)]
    assert run(models.plan_steps, vllm, steps) == ([], 1)


@releases("0.23.0", "0.24.0", "0.25.1", "0.26.0", "0.36.0")
def test_unused_top_k_entries_name_no_slot(run, vllm):
    lookup = {"positions": [1, -1, 2, 4], "block_table": [7, 0], "block_size": 2}
    assert run(models.to_slots, vllm, **lookup) == [15, 0, 0, 0]
    apply(vllm, "rocm-invalid-token")
    assert run(models.to_slots, vllm, **lookup) == [15, -1, 0, -1]


def test_the_draft_gets_scores_only_under_dcp_with_the_b12x_indexer(run, tmp_path):
    fork = write_fork(tmp_path)
    assert run(models.draft_scores, fork, dcp=4, uses_b12x=True) is None
    apply(fork, "mtp-topk-scores")
    shape = (models.MAX_BATCH_TOKENS, models.TOP_K)
    assert run(models.draft_scores, fork, dcp=4, uses_b12x=True) == (shape, "torch.float32")
    assert run(models.draft_scores, fork, dcp=1, uses_b12x=True) is None
    assert run(models.draft_scores, fork, dcp=4, uses_b12x=False) is None
    assert run(models.draft_scores, fork, dcp=4, uses_b12x=True, is_sparse=False) is None
