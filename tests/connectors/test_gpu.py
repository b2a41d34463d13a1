"""What only a GPU can prove: our idea of each page format, and real models' cache bytes."""

import dataclasses

import pytest
import torch

from kvferry_connectors.kernels import Memory
from kvferry_connectors.layout import PROVEN_PLANE_BYTES
from kvferry_connectors.pairing import pair
from kvferry_connectors.plan import Limits, Want, plan
from kvferry_connectors.seal import Seal
from tests.support import faults
from tests.support.caches import Record, Shape, random_cache
from tests.support.ranks import carry_out
from tests.support.slim import EAGER, GRAPHS, slim
from tests.support.vllm import hand_off, running
from tests.support.witness import KVFERRY, prompt, wait_until_all_is_free

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
NUM_TOKENS = 777
RECORDS = {key: Record(key[0], planes, layers=2) for key, planes in PROVEN_PLANE_BYTES.items()}
RECORDS["kv", 256] = Record("kv", (256,), layers=2, heads=2)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device="cuda")


def insert(record, pages, values, slots):
    from vllm import _custom_ops as ops
    from vllm.models.deepseek_v41.common.ops.cache_utils import quantize_and_insert_k_cache

    one, width, rows = torch.ones(1, device="cuda"), pages.shape[-1], pages[:, 0]
    latent, rope = values[:, :512].contiguous(), values[:, 512:].contiguous()
    if record.kind == "kv":
        key, value = (part.contiguous() for part in latent.view(-1, 4, 2, 64).unbind(1)[:2])
        caches = pages.view(torch.bfloat16).transpose(1, 2).split(64, -1)
        ops.reshape_and_cache_flash(key, value, *caches, slots, "auto", one, one)
    elif record.kind == "indexer":
        ops.indexer_k_quant_and_cache(latent[:, :128].contiguous(), rows, slots, 128, "ue8m0")
    elif width in (584, 528):
        quantize_and_insert_k_cache(latent, rows, slots, rows.shape[1], bytes_per_token=width)
    else:
        dtype = {1152: "auto", 576: "fp8", 656: "fp8_ds_mla"}[width]
        cache = rows.view(torch.bfloat16) if dtype == "auto" else rows
        ops.concat_and_cache_mla(latent, rope, cache, slots, dtype, one)


def gather(record, pages, table, count):
    from vllm import _custom_ops as ops
    from vllm.models.deepseek_v41.common.ops.cache_utils import dequantize_and_gather_k_cache_triton

    def empty(width, dtype=torch.uint8):
        return torch.zeros(count, width, dtype=dtype, device="cuda")

    width, rows, blocks, bounds = pages.shape[-1], pages[:, 0], ints([table.ids]), ints([0, count])
    if record.kind == "kv":  # FlashAttention reads these in place, so there is no gather kernel.
        return pages[blocks[0]].transpose(1, 2).flatten(0, 1)[:count]
    if record.kind == "indexer":
        keys, scales = empty(128), empty(4)
        ops.cp_gather_indexer_k_quant_cache(rows, keys, scales, blocks, bounds)
        return torch.cat([keys, scales], 1)
    if width == 656:
        out = empty(576, torch.bfloat16)
        ops.cp_gather_and_upconvert_fp8_kv_cache(rows, out, blocks, ints([0]), 1)
    elif width in (584, 528):
        out = empty(512, torch.bfloat16)
        dequantize_and_gather_k_cache_triton(
            out[None], rows, ints([count]), None, blocks, rows.shape[1], 0
        )
    else:
        ops.cp_gather_cache(rows, out := empty(width), blocks, bounds, 1)
    return out


class Filled:
    """One rank whose rows vLLM's own insert kernel has written."""

    def __init__(self, record, shape, rank, values):
        self.record, self.layout = record, shape.layout([record], rank)
        self.table = shape.table(NUM_TOKENS, seed=shape.dcp)
        self.memory = Memory(random_cache(self.layout, 0, "cuda").zero_(), 2 << 20)
        places = {token: shape.locate(token) for token in range(NUM_TOKENS)}
        self.tokens = [token for token, place in places.items() if place[0] == rank]
        size = shape.block_tokens
        slots = [self.table.ids[places[t][1]] * size + places[t][2] for t in self.tokens]
        for pages, layer in zip(self.pages(), values, strict=True):
            insert(record, pages, layer[self.tokens], ints(slots, torch.int64))

    def pages(self):
        for c in self.layout.groups[0].caches:
            shape = self.layout.num_blocks, c.num_heads, c.page_rows, c.row_stride
            strides = c.block_stride, c.page_rows * c.row_stride, c.row_stride, 1
            yield self.memory.cache.as_strided(shape, strides, c.offset)

    def read(self):
        count = len(self.tokens)
        return torch.stack([gather(self.record, p, self.table, count) for p in self.pages()])


@pytest.mark.parametrize("block_major", [False, True])
@pytest.mark.parametrize("record", RECORDS.values(), ids=[f"{k}-{n}" for k, n in RECORDS])
def test_vllms_kernels_read_back_what_they_wrote_after_resharding(record, block_major):
    values = torch.randn(2, NUM_TOKENS, 576, device="cuda") * torch.rand(NUM_TOKENS, 1).cuda() * 9
    values, plain = values.bfloat16(), Shape(block_major=block_major)
    source = Filled(record, plain, 0, values)
    expected, layouts = source.read(), [source.layout]
    assert len(expected[0].flatten(1).float().unique(dim=0)) == NUM_TOKENS
    decodes = [dataclasses.replace(plain, block_tokens=size) for size in (32, 128)]
    decodes += [dataclasses.replace(plain, tp=4, dcp=4)] * (record.heads == 1)
    for shape in decodes:
        for rank in range(shape.tp):
            target = Filled(record, shape, rank, values)
            written_in_place = target.memory.cache.clone()
            target.memory.cache.zero_()
            seal, want = Seal(NUM_TOKENS, [source.table], 0, 1), Want(0, NUM_TOKENS, [target.table])
            for piece in plan(layouts, pair(layouts, target.layout), seal, want, Limits(200_000)):
                carry_out(piece, source.memory, target.memory)
            assert torch.equal(target.read(), expected[:, target.tokens])
            assert torch.equal(target.memory.cache, written_in_place)


@pytest.mark.vllm
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("model", "num_tokens", "must_have", "decode_flags"),
    [("slim-glm-mtp", 4096, "layers.78.", GRAPHS), ("slim-v4", 1025, "state_cache", EAGER)],
    ids=["glm-mtp", "v4"],
)
def test_decodes_pages_equal_prefills(model, num_tokens, must_have, decode_flags):
    sizes = 4608, 3 * 10**9 if model == "slim-v4" else 10**9
    specs = (
        slim(model, "prefill", KVFERRY, *sizes),
        slim(model, "decode", KVFERRY, *sizes, decode_flags),
    )
    with running(*specs) as (prefill, decode):
        seen = []
        for tokens in (prompt(num_tokens), prompt(num_tokens)):
            params = prefill.prefill(tokens)
            (sent,) = faults.call(prefill, "page_digests", block_ids=params["remote_block_ids"])
            faults.call(decode, "digest_next_load")
            decode.complete(tokens, 4, kv_transfer_params=params, ignore_eos=True)
            assert faults.call(decode, "loaded_digests") == [sent]
            print(f"{model}: {len(sent)} caches, {sum(n for _, n in sent.values())} non-zero bytes")
            assert any(must_have in name for name in sent)
            assert [name for name, (_, non_zero) in sent.items() if not non_zero] == []
            seen.append(sent)
        assert seen[0] != seen[1]
        wait_until_all_is_free(prefill, decode)


@pytest.mark.vllm
@pytest.mark.timeout(1200)
def test_a_handoff_gives_the_logprobs_of_one_engine_in_vllms_default_layout():
    roles = "aggregated", "prefill", "decode"
    with running(*(slim("slim-glm", r, KVFERRY, 4608, 10**9) for r in roles)) as engines:
        whole, prefill, decode = engines
        assert ["Using BLHNC KV" in e.log.read_text() for e in engines] == [False, True, True]
        for engine in engines:
            faults.call(engine, "enliven_weights")
        tokens = prompt(3009)  # More than the indexer selects, and one past a block's edge.
        other = prompt(1500) + tokens[1500:]

        def logprobs(reply):
            return torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"])

        forced = {"max_tokens": 8, "logprobs": 0, "allowed_token_ids": [7]}
        forced["return_tokens_as_token_ids"] = True  # These engines have no tokenizer.
        whole.complete(tokens)  # So that it too starts from cached rows and the last token.
        expected = logprobs(whole.complete(tokens, **forced))
        error = (logprobs(hand_off(prefill, decode, tokens, **forced)) - expected).abs().max()
        control = (logprobs(whole.complete(other, **forced)) - expected).abs().max()
        print(f"logprobs differ by {error:.5f}, and by {control:.5f} with half the prompt changed")
        assert decode.transferred_tokens() == len(tokens)
        assert error < control / 4
