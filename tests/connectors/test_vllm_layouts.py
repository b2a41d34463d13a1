"""Real vLLM on the CPU, with the witness as judge. `-m vllm` runs every pair of layouts."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import faults
from tests.support.vllm import DEMO_MODEL, NIXL, Spec, hand_off, running
from tests.support.witness import (
    DCP2_BY_1,
    DCP2_BY_64,
    DP2,
    KVFERRY,
    prompt,
    wait_until_all_is_free,
    witness,
    wrong_percent,
)

pytestmark = pytest.mark.vllm
# Either side of the edges of blocks, of DCP2's double blocks and of windows; then three chunks.
LENGTHS = (1, 2, 31, 33, 63, 64, 65, 127, 128, 129, 191, 192, 255, 256, 257, 511, 513, 1500, 4000)
V4 = {"model": "witness-v4"}
V41_CACHES = [
    {"name": "attn.swa_cache", "layers": [0, 1, 2], "plane_bytes": [528]}
    | {"block_size": 32, "window": 128, "replay": True},
    {"name": "attn", "layers": [1], "plane_bytes": [528], "tokens_per_row": 2},
    {"name": "attn", "layers": [2], "plane_bytes": [528]},
    {"name": "attn.indexer.k_cache", "layers": [1], "plane_bytes": [128, 4], "tokens_per_row": 2},
    {"name": "attn.compressor.state_cache", "layers": [1], "plane_bytes": [4096]}
    | {"block_size": 8, "ring": True},
]
V41 = (f"--hf-overrides={json.dumps({'witness_caches': V41_CACHES})}",)
LAYER_MAJOR = {"env": {"VLLM_KV_CACHE_LAYOUT": "LBNHC"}}


def case(name, prefill=(), decode=(), in_ci=False, **both):
    specs = witness("prefill", *prefill, **both), witness("decode", *decode, **both)
    return pytest.param(specs, id=name, marks=() if in_ci else pytest.mark.exhaustive)


@pytest.fixture(
    scope="module",
    params=[
        case("plain-into-dcp2-by-1", decode=DCP2_BY_1, in_ci=True),
        case("dcp2-by-1-into-plain", prefill=DCP2_BY_1, in_ci=True),
        case("v4", in_ci=True, **V4),
        case("plain"),
        case("dcp2-by-1-into-dcp2-by-64", DCP2_BY_1, DCP2_BY_64),
        case("dcp2-by-64-into-tp2", DCP2_BY_64, ["--tensor-parallel-size=2"]),
        case("blocks-of-32-into-128", ["--block-size=32"], ["--block-size=128"]),
        case("blocks-of-64-into-dcp2-of-16", decode=[*DCP2_BY_1, "--block-size=16"]),
        case("layer-major", **LAYER_MAJOR),
        case("dp2-into-dp2", DP2, DP2),
        case("v4-blocks-of-256-into-512", decode=["--block-size=512"], **V4),
        case(
            "v4.1-blocks-of-64-into-128",
            [*V41, "--block-size=64"],
            [*V41, "--block-size=128"],
            **V4,
        ),
        case("mori-plain", transport="mori"),
        case("mori-plain-into-dcp2-by-1", decode=DCP2_BY_1, transport="mori"),
    ],
)
def pair(request):
    with running(*request.param) as engines:
        yield engines


def num_ranks(engine):
    return 2 if DP2[0] in engine.spec.flags else 1


def test_no_row_is_wrong(pair):
    prefill, decode = pair
    before, expected = decode.transferred_tokens(), 0
    for turn, length in enumerate(LENGTHS):
        tokens = prompt(length)
        params = prefill.prefill(tokens, rank=turn % num_ranks(prefill))
        rank = turn // 2 % num_ranks(decode)
        reply = decode.complete(tokens, 3, rank=rank, kv_transfer_params=params)
        assert wrong_percent(reply) == 0, f"{length} tokens"
        assert params["remote_num_tokens"] >= max(length - 1, 1)
        expected += params["remote_num_tokens"] * (length > 1)  # A lone token counts as local.
    wait_until_all_is_free(prefill, decode)
    assert decode.transferred_tokens() - before == expected


def test_no_row_is_wrong_with_many_requests_at_once(pair):
    prompts = [prompt(length) for length in range(50, 900, 37)]
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda tokens: hand_off(*pair, tokens, 1 + len(tokens) % 9), prompts)
    assert {wrong_percent(reply) for reply in replies} == {0}
    wait_until_all_is_free(*pair)


def test_only_what_decode_lacks_is_moved(pair):
    prefill, decode = pair

    def mla_bytes_of(tokens):
        before = decode.metric("vllm:kvferry_bytes_total", kind="mla")
        assert wrong_percent(hand_off(prefill, decode, tokens, 2, rank=0)) == 0
        wait_until_all_is_free(prefill, decode)
        return decode.metric("vllm:kvferry_bytes_total", kind="mla") - before

    shared, cold = prompt(1024), mla_bytes_of(prompt(1281))
    mla_bytes_of(shared + prompt(1))  # V4 is cached only where its windows met a block edge.
    assert mla_bytes_of(shared + prompt(257)) == pytest.approx(cold / 5, rel=0.01)
    # A window reaches back into the hit here, and V4.1 keeps its window out of the prefix cache.
    assert mla_bytes_of(shared + prompt(9)) < cold / 100


def test_metrics_count_bytes_seconds_and_descriptors_by_kind(pair):
    hand_off(*pair, prompt(300))
    wait_until_all_is_free(*pair)
    for kind in ("mla", "indexer"):
        assert pair[1].metric("vllm:kvferry_bytes_total", kind=kind) > 0
        assert pair[1].metric("vllm:kvferry_seconds_total", kind=kind) > 0
    assert pair[1].metric("vllm:kvferry_descriptors_total") > 0
    assert pair[1].metric("vllm:kvferry_failed_loads_total") == 0


@pytest.mark.exhaustive
def test_the_witness_sees_stock_nixl_scramble_the_first_case():
    specs = witness("prefill", connector=NIXL), witness("decode", *DCP2_BY_1, connector=NIXL)
    with running(*specs) as (prefill, decode):
        assert wrong_percent(hand_off(prefill, decode, prompt(1000))) >= 98
        assert wrong_percent(decode.complete(prompt(1000), 3)) == 0


@pytest.mark.exhaustive
def test_pages_are_equal_byte_for_byte():
    with running(witness("prefill", **V4), witness("decode", **V4)) as (prefill, decode):
        tokens = prompt(1025)
        params = prefill.prefill(tokens)
        sent = faults.call(prefill, "page_digests", block_ids=params["remote_block_ids"])
        faults.call(decode, "digest_next_load")
        decode.complete(tokens, kv_transfer_params=params)
        assert faults.call(decode, "loaded_digests") == sent


@pytest.mark.exhaustive
def test_a_real_model_gives_the_same_text_across_tp_sizes_and_block_sizes():
    prefill = Spec(DEMO_MODEL, "prefill", (), KVFERRY)
    decode = Spec(DEMO_MODEL, "decode", ("--tensor-parallel-size=3", "--block-size=32"), KVFERRY)
    text = " ".join(f"Ferry {i} leaves at {i + 5} from pier {i % 3}." for i in range(1, 20))
    with running(prefill, decode) as pair:
        handed = hand_off(*pair, text, 12)
        assert pair[1].transferred_tokens() == handed["usage"]["prompt_tokens"]
        assert handed["choices"][0]["text"] == pair[0].complete(text, 12)["choices"][0]["text"]
