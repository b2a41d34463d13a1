"""A miniature of the b12x fork, whose decoder takes a score buffer that its draft never gives."""

DRAFT_FILE = "model_executor/models/deepseek_mtp.py"
DECODER_FILE = "model_executor/models/deepseek_v2.py"

_FILES = {
    "__init__.py": "raise ImportError('the patcher must not import vLLM')\n",
    "model_executor/layers/sparse_attn_indexer.py": """\
def _use_b12x_sparse_indexer():
    return True
""",
    DECODER_FILE: """\
class DeepseekV2DecoderLayer:
    def __init__(self, topk_indices_buffer=None, topk_scores_buffer=None):
        self.buffers = topk_indices_buffer, topk_scores_buffer
""",
    DRAFT_FILE: """\
import torch

from .deepseek_v2 import DeepseekV2DecoderLayer


class DeepSeekMultiTokenPredictorLayer:
    def __init__(self, vllm_config, prefix):
        rows = vllm_config.scheduler_config.max_num_batched_tokens
        model = vllm_config.speculative_config.draft_model_config.hf_config
        topk_indices_buffer = None
        if hasattr(model, "index_topk"):  # rows \u00d7 top-k
            topk_indices_buffer = torch.zeros(rows, model.index_topk, dtype=torch.int32)
        self.mtp_block = DeepseekV2DecoderLayer(
            topk_indices_buffer=topk_indices_buffer,
        )


def elsewhere(topk_indices_buffer):
    return dict(
        topk_indices_buffer=topk_indices_buffer,
    )
""",
}


def write_fork(folder):
    package = folder / "vllm"
    for file, source in _FILES.items():
        (package / file).parent.mkdir(parents=True, exist_ok=True)
        (package / file).write_bytes(source.encode())
    return package
