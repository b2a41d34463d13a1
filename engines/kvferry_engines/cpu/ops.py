"""The operators of vLLM's CPU model runner, in torch. Only vLLM's CPU wheel has them compiled.

Names and signatures are those of `vllm._cpu_ops`. `idx_mapping` takes a request's place in the
batch to its row in the runner's state; `query_start_loc` bounds its tokens in the batch.
"""

import math

import numpy as np
import torch
from torch import Tensor


def _token_owners(query_start_loc: Tensor) -> Tensor:
    """Each token's request, as a place in the batch."""
    return torch.repeat_interleave(query_start_loc.diff().long())


def _token_positions(
    idx_mapping: Tensor, query_start_loc: Tensor, num_computed_tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's request, as a state row, and its position in that request."""
    owners = _token_owners(query_start_loc)
    rows = idx_mapping[owners]
    return rows, num_computed_tokens[rows] + torch.arange(len(owners)) - query_start_loc[owners]


def gather_block_table_cpu(
    block_table: Tensor,
    output: Tensor,
    idx_mapping: Tensor,
    num_blocks: Tensor,
    num_reqs_padded: int,
) -> None:
    in_use = torch.arange(block_table.shape[1]) < num_blocks[idx_mapping, None]
    output[: len(idx_mapping)] = block_table[idx_mapping] * in_use


def compute_slot_mapping_cpu(
    block_table: Tensor,
    slot_mapping: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    block_size: int,
    mapping_enabled: bool,
    pad_slot_id: int,
) -> None:
    slot_mapping.fill_(pad_slot_id)
    if mapping_enabled:
        rows = idx_mapping[_token_owners(query_start_loc)]
        # The runner ignores DCP, whose tables are narrower. Only the witness runs with DCP,
        # and it finds its own slots.
        columns = (positions // block_size).clamp(max=block_table.shape[1] - 1)
        slot_mapping[: len(rows)] = block_table[rows, columns] * block_size + positions % block_size


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    """`next_prefill_tokens` is left alone: only speculative decoding reads it."""
    rows, positions = _token_positions(idx_mapping, query_start_loc, num_computed_tokens)
    input_ids[: len(rows)] = all_token_ids[rows, positions]


def prepare_pos_seq_lens_cpu(
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    pos: Tensor,
    seq_lens: Tensor,
) -> None:
    _, positions = _token_positions(idx_mapping, query_start_loc, num_computed_tokens)
    pos[: len(positions)] = positions
    seq_lens.zero_()
    seq_lens[: len(idx_mapping)] = num_computed_tokens[idx_mapping] + query_start_loc.diff()


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int,
) -> Tensor:
    """Feed each decoding request its last token, and return where the logits are wanted."""
    last = query_start_loc[1:].long() - 1
    decoding = seq_lens > prefill_len[idx_mapping]
    input_ids[last[decoding]] = last_sampled_tokens[idx_mapping[decoding], 0].to(input_ids.dtype)
    return last


def post_update_cpu(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    total_len: Tensor,
) -> None:
    num_computed_tokens[idx_mapping] += query_start_loc.diff()
    rows, tokens = idx_mapping[num_sampled > 0], sampled_tokens[num_sampled > 0, 0]
    last_sampled_tokens[rows, 0] = tokens.to(last_sampled_tokens.dtype)
    all_token_ids[rows, total_len[rows]] = tokens.to(all_token_ids.dtype)
    total_len[rows] += 1


def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    rows, positions = _token_positions(idx_mapping, query_start_loc, num_computed_tokens)
    return all_token_ids[rows, (positions + 1).clamp(max=all_token_ids.shape[1] - 1)].long()


def gumbel_sample_cpu(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """The noise depends on seed and position alone, so a seeded request ignores its batch."""
    sampled = logits.argmax(-1)
    for row, request in enumerate(expanded_idx_mapping.tolist()):
        if heat := float(temperature[request]):
            generator = np.random.default_rng([int(seeds[request]) % 2**64, int(positions[row])])
            noise = torch.from_numpy(generator.gumbel(size=logits.shape[1]))
            sampled[row] = (logits[row] / (heat if apply_temperature else 1) + noise).argmax()
    return sampled


def apply_logit_bias_cpu(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    positions: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool,
) -> None:
    for row, request, position in zip(logits, expanded_idx_mapping, positions, strict=True):
        allowed = allowed_token_ids[request, : num_allowed_token_ids[request]]
        if len(allowed):
            kept = row[allowed]
            row.fill_(-math.inf)
            row[allowed] = kept
        biased = slice(num_logit_bias[request])
        row[logit_bias_token_ids[request, biased]] += logit_bias[request, biased]
        if position + 1 < min_lens[request]:
            stops = stop_token_ids[request, : num_stop_token_ids[request]]
            kept = row[stops]
            row[stops] = -math.inf
            if restore_when_all_masked[request] and row.max() == -math.inf:
                row[stops] = kept  # The grammar allows nothing but stopping.
