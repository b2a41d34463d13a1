"""`kv_transfer_params` in each protocol: what a prefill rank returns and a decode rank reads."""

import re
import time
from dataclasses import dataclass
from typing import Any

from kvferry_engines.sim.config import Config, Transfer

Params = dict[str, Any]
_PREFILL_ADDRESS = re.compile(r"___prefill_addr_host:(.+?),handshake:\d+,notify:(\d+)___")


@dataclass(frozen=True)
class Source:
    """Where a decode rank finds one cache."""

    host: str
    port: int
    query: dict[str, str]


def engine_id(config: Config, transfer: Transfer, rank: int) -> str:
    if transfer.is_moriio:
        return f"{transfer.host}:{transfer.handshake_port}"
    return transfer.engine_id + (f"_dp{rank}" if config.dp_size > 1 else "")


def side_channel_port(config: Config, transfer: Transfer, rank: int) -> int:
    if transfer.is_moriio:
        return transfer.port + (rank - config.ranks.start) * config.tp_size
    return transfer.port + rank * (config.tp_size if transfer.protocol == "mooncake" else 1)


def lease_key(transfer: Transfer, params: Params, request_id: str) -> str:
    by_request = transfer.protocol in ("pull", "mooncake")
    return request_id if by_request else str(params["transfer_id"])


def issue(
    config: Config, transfer: Transfer, rank: int, request_id: str, num_tokens: int, asked: Params
) -> Params:
    num_blocks = -(-num_tokens // config.block_size)
    common = {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_block_ids": [list(range(1, num_blocks + 1))],
        "remote_engine_id": engine_id(config, transfer, rank),
        "remote_host": transfer.host,
    }
    if transfer.is_moriio:
        return common | {
            "remote_handshake_port": transfer.handshake_port,
            "remote_notify_port": transfer.port,
            "remote_dp_rank": rank,
            "remote_dp_rank_override": True,
            "remote_dp_size": config.dp_size,
            "remote_dp_size_local": len(config.ranks),
            "tp_size": config.tp_size,
            "transfer_id": asked["transfer_id"],
        }
    common["remote_request_id"] = request_id
    common["remote_port"] = side_channel_port(config, transfer, rank)
    if transfer.protocol == "mooncake":
        return common | {
            "remote_pcp_size": 1,
            "remote_dcp_size": 1,
            "remote_ptp_size": config.tp_size,
            "last_token_id": 0,
            "remote_multi_nodes_meta_mapping": {},
            "num_prompt_blocks": num_blocks,
            "remote_block_size": config.block_size,
        }
    common |= {"tp_size": config.tp_size, "dcp_size": 1, "pp_size": 1}
    common |= {"remote_num_tokens": num_tokens, "transfer_mode": transfer.protocol}
    if transfer.protocol == "push":
        return common
    return common | {
        "remote_blocks_expiry_time": time.perf_counter() + transfer.lease_s,
        "remote_lease_extension": int(transfer.lease_s * 2 // 3),
        "remote_registration_generation": 0,
    }


def locate(transfer: Transfer, params: Params, request_id: str) -> Source:
    """Raises KeyError where vLLM's scheduler would crash or hang on a missing field."""
    if not transfer.is_moriio:
        key = lease_key(transfer, params, params["remote_request_id"])
        query = {"key": key, "engine": params["remote_engine_id"]}
        return Source(params["remote_host"], params["remote_port"], query)
    for name in ("remote_engine_id", "remote_block_ids"):
        if name not in params:
            raise KeyError(name)
    if embedded := _PREFILL_ADDRESS.search(request_id):
        host, port = embedded[1], int(embedded[2])
    else:
        host, port = params["remote_host"], int(params["remote_notify_port"])
    ranks_per_node = params.get("remote_dp_size_local") or params.get("remote_dp_size", 1)
    node, local_rank = divmod(params.get("remote_dp_rank", 0), ranks_per_node)
    hosts = params.get("remote_hosts") or []
    port += local_rank * (params.get("remote_tp_size") or params.get("tp_size") or 1)
    return Source(hosts[node] if node < len(hosts) else host, port, {"key": params["transfer_id"]})
