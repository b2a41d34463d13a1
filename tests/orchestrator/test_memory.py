"""The memory estimate, against what engines have reported in published runs."""

import json

import pytest

from tests.support.topologies import outcome

GIB = 2**30
GLM52, V41 = "GLM-5.2-FP8", "DeepSeek-V4.1-Flash"
MXFP4 = {"attention-config": {"indexer_kv_dtype": "mxfp4"}}
FLASHINFER = {"attention-backend": "FLASHINFER_MLA_SPARSE_DSV41"}
MTP = {"speculative-config": {"method": "mtp", "num_speculative_tokens": 3}}
ENGRAM = {"engram-config": {"cpu_offload": True}}


def budget(model, hardware, engine=None, **pool):
    topology = {"model": model, "hardware": hardware, "engine": engine or {}, "aggregated": pool}
    return outcome(json.dumps(topology)).budgets["aggregated"]


@pytest.mark.parametrize(
    ("hardware", "cache_gib", "num_tokens"),
    [("mi355x", 19.06, 429_124), ("mi300x", 34.0, 765_359), ("mi300x", 46.58, 1_048_576)],
)
def test_glm_cache_matches_three_engine_reports(hardware, cache_gib, num_tokens):
    token_bytes = budget(GLM52, hardware, dp=8, ep=True).token_bytes
    assert token_bytes == pytest.approx(cache_gib * GIB / num_tokens, rel=0.01)


def test_slim_glm_matches_what_vllm_reported_on_an_h100(request):
    slim = str(request.config.rootpath / "benchmarks/models/slim-glm")
    tokens = budget(slim, "h100", {"kv-cache-memory-bytes": "4g"}).pool_tokens()
    assert tokens == pytest.approx(74_112, rel=0.01)


@pytest.mark.parametrize(
    ("model", "hardware", "engine", "expected"),
    [
        ("GLM-5.1-FP8", "h200", {}, 61_464),
        ("GLM-5.1-FP8", "mi300x", {}, 55_224),
        (GLM52, "h200", {}, 53_940),
        (GLM52, "h200", MTP, 53_940 + 788),
        (GLM52, "b200", {}, 47_700),
        (GLM52, "b200", {"kv-cache-dtype": "auto"}, 92_628),
        (GLM52, "b200", {"kv-cache-dtype": "nvfp4_ds_mla"}, 30_228),
        (GLM52, "h200", {"decode-context-parallel-size": 4}, 53_940 / 4),
        ("DeepSeek-V3.2", "h200", {"kv-cache-dtype": "fp8"}, 48_068),
        ("DeepSeek-R1", "h200", {}, 70_272),
        ("DeepSeek-V4-Flash", "h200", {}, 3850.25),
        ("DeepSeek-V4-Pro", "b200", MXFP4, 5031.44),
        (V41, "h200", {}, 1790),
        (V41, "b200", {}, 1650),
        (V41, "b200", MXFP4 | FLASHINFER, 1450),
        (V41, "b200", MXFP4 | {"kv-cache-dtype": "nvfp4_ds_mla"}, 890),
        ("DeepSeek-V4-Flash-W8A8", "910c", {}, None),
    ],
)
def test_bytes_per_token_follow_the_record_format(model, hardware, engine, expected):
    assert budget(model, hardware, engine, tp=8).token_bytes == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("model", "engine", "pool", "reported_gib"),
    [
        (GLM52, {}, {"tp": 8}, 89.5),
        (GLM52, {}, {"dp": 16, "ep": True}, 65.1),
        (GLM52, {}, {"dp": 8, "ep": True}, 107.8),
        ("GLM-5.2-NVFP4", {}, {"tp": 8}, 55.0),
        (V41, ENGRAM, {"tp": 2}, 145),
        (V41, ENGRAM, {"tp": 4}, 81.2),
        (V41, ENGRAM, {"tp": 8}, 36),
    ],
)
def test_weights_are_at_or_a_little_under_the_reported_size(model, engine, pool, reported_gib):
    assert 0.87 < budget(model, "b200", engine, **pool).weight_bytes / GIB / reported_gib < 1.02


def test_any_other_model_is_read_from_its_folder(tmp_path):
    config = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(config | {"hidden_size": 4096}))
    with (tmp_path / "model.safetensors").open("wb") as weights:
        weights.truncate(16 * GIB)
    found = budget(str(tmp_path), "h100", tp=2, dp=2)
    assert (found.token_bytes, found.weight_bytes) == (32 * 2 * 4 * 128 * 2, 8 * GIB)
