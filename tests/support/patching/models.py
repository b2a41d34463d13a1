"""Runs a release's own ROCm sparse attention code and MTP draft layer on the CPU.

The kernels go through Triton's interpreter, so call these in a process with TRITON_INTERPRET=1.
"""

import inspect
import itertools
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import triton
import triton.language as tl

from tests.support.patching.loading import AnyBase, Loader

BACKEND = "vllm.v1.attention.backends.mla.rocm_aiter_mla_sparse"
DRAFT = "vllm.model_executor.models.deepseek_mtp"
TOP_K = 4
MAX_BATCH_TOKENS = 32


def _backend(package, **stand_ins):
    bases = ("AttentionBackend", "AttentionMetadata", "AttentionMetadataBuilder")
    bases += ("SparseMLAAttentionImpl", "MLAAttentionImpl", "SparseMLACommonImpl")
    bases += ("SparseMLACommonMetadata", "SparseMLACommonMetadataBuilder")
    stand_ins |= dict.fromkeys(bases, AnyBase) | {"triton": triton, "tl": tl}
    return Loader(package, BACKEND, stand_ins).load(BACKEND)


def _config(**more):
    config = MagicMock(**more)
    config.scheduler_config.max_num_batched_tokens = MAX_BATCH_TOKENS
    config.model_config.hf_config.index_topk = TOP_K
    config.model_config.max_model_len = 1024
    config.model_config.get_num_attention_heads.return_value = 16
    return config


def plan_steps(package, batches):
    """The steps that run on a plan made for other lengths, and the number of plans made.

    A batch lists its requests as (tokens computed before, tokens in this step).
    """
    plans = []
    builder = _backend(
        package,
        get_mla_metadata_info_v1=lambda *_, **__: [(1, torch.int32)] * 6,
        get_mla_metadata_v1=lambda _, kv_starts, *__, **___: plans.append(
            kv_starts.diff().tolist()
        ),
    ).ROCMAiterMLASparseMetadataBuilder(MagicMock(), [], _config(), torch.device("cpu"))
    stale = []
    for step, batch in enumerate(batches):
        metadata = builder.build(0, _common_metadata(batch))
        lengths = [min(done + i + 1, TOP_K) for done, count in batch for i in range(count)]
        if metadata.work_meta_data is not None and plans[-1] != lengths:
            stale.append(step)
    return stale, len(plans)


def _common_metadata(batch):
    counts = [count for _, count in batch]
    starts = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)
    lengths = torch.tensor([done + count for done, count in batch], dtype=torch.int32)
    return MagicMock(
        num_reqs=len(batch),
        num_actual_tokens=sum(counts),
        max_query_len=max(counts),
        max_seq_len=int(lengths.max()),
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=lengths,
        seq_lens_cpu=lengths,
    )


def to_slots(package, positions, block_table, block_size):
    """The cache slots that the kernel gives for one token's top-k positions."""

    def ints(values):
        return torch.tensor(values, dtype=torch.int32)

    slots = ints([99] * len(positions))
    convert = _backend(package).triton_convert_req_index_to_global_index
    has_stride = "BLOCK_STRIDE_ROWS" in inspect.signature(convert).parameters  # As in 0.36.0.
    convert(
        ints([0]),
        ints([block_table]),
        ints([positions]),
        ints([0, len(positions)]),
        slots,
        BLOCK_SIZE=block_size,
        NUM_TOPK_TOKENS=len(positions),
        BLOCK_N=len(positions),
        **({"BLOCK_STRIDE_ROWS": block_size} if has_stride else {}),
    )
    return slots.tolist()


def draft_scores(package, dcp, uses_b12x, is_sparse=True):
    """The shape and type of the score buffer that the draft gives its decoder layer, if any."""
    decoder = MagicMock()
    stand_ins = {
        "DeepseekV2DecoderLayer": decoder,
        "DeepseekV2MixtureOfExperts": AnyBase,
        "_use_b12x_sparse_indexer": lambda: uses_b12x,
        "current_platform.device_type": "cpu",
    }
    model = SimpleNamespace(hidden_size=8, rms_norm_eps=1e-6, vocab_size=8)
    if is_sparse:
        model.index_topk = TOP_K
    config = _config(**{"speculative_config.draft_model_config.hf_config": model})
    config.parallel_config.decode_context_parallel_size = dcp
    Loader(package, DRAFT, stand_ins).load(DRAFT).DeepSeekMultiTokenPredictorLayer(config, "draft")
    scores = decoder.call_args.kwargs.get("topk_scores_buffer")
    return None if scores is None else (tuple(scores.shape), str(scores.dtype))
