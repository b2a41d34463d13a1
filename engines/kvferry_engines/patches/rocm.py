"""Patches for vLLM's sparse MLA attention on ROCm."""

from kvferry_engines.patches.patch import SPARSE_MLA_FAMILIES, Edit, Patch, Place, Sign

_BACKEND = "v1/attention/backends/mla/rocm_aiter_mla_sparse.py"
_BUILD = Place(_BACKEND, "ROCMAiterMLASparseMetadataBuilder.build")
_TO_SLOTS = Place(_BACKEND, "_convert_req_index_to_global_index_kernel")

SPARSE_METADATA = Patch(
    id="rocm-sparse-metadata",
    summary="Plan the sparse attention kernel's work anew when a batch's lengths change",
    families=SPARSE_MLA_FAMILIES,
    builds=("vllm-0.23.0", "vllm-0.24.0", "vllm-0.25.1"),
    platforms=("rocm",),
    own_fix=(Sign(_BUILD, "clamped_context_lens.tobytes()"),),
    relies_on=(
        Sign(_BUILD, "seg_lengths = np.diff(starts)"),
        Sign(_BUILD, "common_attn_metadata.seq_lens_cpu[:num_reqs]"),
    ),
    edits=(
        Edit(
            _BUILD,
            "metadata_key = (",
            """
            # A token attends to min(its position + 1, top-k) others, so the plan also depends
            # on where each request starts: in the batch, and in its own sequence.
            first_positions = common_attn_metadata.seq_lens_cpu[:num_reqs].numpy() - seg_lengths
            metadata_key = (
                starts.tobytes(),
                first_positions.clip(max=self.topk_tokens).tobytes(),
            """,
        ),
    ),
)

INVALID_TOKEN = Patch(
    id="rocm-invalid-token",
    summary="Mark an unused top-k entry as -1, not as slot 0; faults on some AITER builds",
    families=SPARSE_MLA_FAMILIES,
    builds=(),
    platforms=("rocm",),
    own_fix=(Sign(_TO_SLOTS, "is_invalid_tok | (~valid_block), -1,"),),
    relies_on=(Sign(_TO_SLOTS, "is_invalid_tok | (~valid_block), 0,"),),
    edits=(
        Edit(
            _TO_SLOTS,
            "out_ptr_ij = out_ptr + seq_start + indice_id",
            """
            out_val = tl.where(valid_block & ~is_invalid_tok, out_val, -1)
            out_ptr_ij = out_ptr + seq_start + indice_id
            """,
        ),
    ),
)
