"""The patch for the MTP draft layer of the b12x fork."""

from kvferry_engines.patches.patch import SPARSE_MLA_FAMILIES, Edit, Patch, Place, Sign

_DRAFT = Place("model_executor/models/deepseek_mtp.py", "DeepSeekMultiTokenPredictorLayer.__init__")
_DECODER = Place("model_executor/models/deepseek_v2.py", "DeepseekV2DecoderLayer.__init__")
_B12X_SWITCH = Place("model_executor/layers/sparse_attn_indexer.py", "_use_b12x_sparse_indexer")

TOPK_SCORES = Patch(
    id="mtp-topk-scores",
    summary="Give the MTP draft the score buffer that the b12x indexer needs under DCP",
    families=SPARSE_MLA_FAMILIES,
    builds=("b12x-df8ad3b",),
    traits=("dcp", "speculative"),
    own_fix=(Sign(_DRAFT, "topk_scores_buffer="),),
    # The anchors also fit stock vLLM and older forks, whose decoder would refuse the argument.
    relies_on=(Sign(_DECODER, "topk_scores_buffer"), Sign(_B12X_SWITCH, "return")),
    edits=(
        Edit(
            _DRAFT,
            "self.mtp_block = DeepseekV2DecoderLayer(",
            """
            from vllm.model_executor.layers.sparse_attn_indexer import _use_b12x_sparse_indexer

            # DCP ranks exchange scores to agree on one top-k: one score for each index.
            draft_scores = None
            has_dcp = vllm_config.parallel_config.decode_context_parallel_size > 1
            if has_dcp and topk_indices_buffer is not None and _use_b12x_sparse_indexer():
                draft_scores = torch.empty_like(topk_indices_buffer, dtype=torch.float32)
            self.mtp_block = DeepseekV2DecoderLayer(
            """,
        ),
        Edit(
            _DRAFT,
            "topk_indices_buffer=topk_indices_buffer,",
            """
            topk_indices_buffer=topk_indices_buffer,
            topk_scores_buffer=draft_scores,
            """,
        ),
    ),
)
