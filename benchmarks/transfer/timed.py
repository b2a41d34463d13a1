"""One stopwatch for both connectors, in decode's scheduler: blocks allocated to rows usable."""

import os
import time
from pathlib import Path
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import nixl

from kvferry_connectors import connector


def timed(base: Any) -> type:
    began: dict[str, float] = {}

    class Timed(base):
        def on_new_request(self, request: Any) -> None:
            if (request.kv_transfer_params or {}).get("fresh_pool"):  # As when the engine started.
                free = self._kv_cache_manager.block_pool.free_block_queue
                blocks = free.popleft_n(free.num_free_blocks)
                free.append_n(sorted(blocks, key=lambda block: block.block_id))
            super().on_new_request(request)

        def update_state_after_alloc(self, request: Any, blocks: Any, num_tokens: int) -> None:
            if num_tokens:
                began[request.request_id] = time.perf_counter()
            super().update_state_after_alloc(request, blocks, num_tokens)

        def update_connector_output(self, output: Any) -> None:
            for request_id in output.finished_recving or ():
                seconds = time.perf_counter() - began.pop(request_id)
                Path(os.environ["LAST_LOAD_FILE"]).write_text(str(seconds))
            super().update_connector_output(output)

    return Timed


NixlConnector = timed(nixl.NixlPullConnector)
KvferryConnector = timed(connector.KvferryConnector)
