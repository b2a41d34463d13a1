"""All that touches vLLM. It uses vLLM's internals, so any other version is refused first."""

import vllm

from kvferry_connectors.settings import require_supported_vllm

require_supported_vllm(vllm.__version__)
