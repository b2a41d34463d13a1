"""The vLLM flags and variables that the simulation models. It ignores the rest."""

import argparse
import json
import os
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from kvferry_engines.sim.calibration import calibrate
from kvferry_engines.sim.timing import Timing

Protocol = Literal["pull", "push", "moriio-read", "moriio-write", "mooncake"]
_TOKEN_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "K": 1 << 10, "M": 1 << 20}
_DEFAULT_CONTEXT_TOKENS = 1 << 20
_DEFAULT_CACHE_TOKENS = 429_000
_DEFAULT_BATCH_TOKENS = 8192


@dataclass(frozen=True)
class Transfer:
    """A `--kv-transfer-config`. `port` is the base of the side channel's ports."""

    protocol: Protocol
    is_producer: bool
    engine_id: str
    host: str
    port: int
    lease_s: float = 30.0
    recomputes: bool = False
    handshake_port: int = 6301
    discovery: str | None = None

    @property
    def renews_leases(self) -> bool:
        return self.protocol in ("pull", "push")

    @property
    def is_moriio(self) -> bool:
        return self.protocol.startswith("moriio")


@dataclass(frozen=True)
class Events:
    """A `--kv-events-config`."""

    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None
    topic: str = ""
    buffer_steps: int = 10_000
    hashes_with_cbor: bool = False
    has_int_hashes: bool = True


@dataclass(frozen=True)
class Config:
    model_names: Sequence[str]
    host: str = "127.0.0.1"
    port: int = 8000
    ranks: range = range(1)
    dp_size: int = 1
    tp_size: int = 1
    is_headless: bool = False
    port_per_rank: bool = False
    max_model_len: int = _DEFAULT_CONTEXT_TOKENS
    max_num_seqs: int = 1024
    block_size: int = 16
    cache_tokens: int = _DEFAULT_CACHE_TOKENS
    caches_prefixes: bool = True
    batch_tokens: int = _DEFAULT_BATCH_TOKENS
    num_drafts: int = 0
    stream_interval: int = 1
    steps_together: bool = False
    events: Events | None = None
    reports_cached_tokens: bool = False
    api_keys: Sequence[str] = ()
    keep_alive_s: float = 5.0
    transfer: Transfer | None = None
    timing: Timing = field(default_factory=Timing)


def parse_args(argv: Sequence[str]) -> Config:
    spelt = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), arg) for arg in argv]
    args, _ = _parser().parse_known_args(spelt)
    cache_tokens = (args.num_gpu_blocks_override or 0) * args.block_size or int(
        os.environ.get("KVFERRY_SIM_CACHE_TOKENS", _DEFAULT_CACHE_TOKENS)
    )
    num_drafts = int(args.speculative_config.get("num_speculative_tokens") or 0)
    hardware = os.environ.get("KVFERRY_SIM_HARDWARE", "mi355x")
    return Config(
        model_names=args.served_model_name or [args.model],
        host=args.host,
        port=args.port,
        ranks=_ranks(args),
        dp_size=args.data_parallel_size,
        tp_size=args.tensor_parallel_size,
        is_headless=args.headless,
        port_per_rank=args.data_parallel_multi_port_external_lb,
        max_model_len=args.max_model_len,
        max_num_seqs=args.max_num_seqs,
        block_size=args.block_size,
        cache_tokens=cache_tokens,
        caches_prefixes=not args.no_enable_prefix_caching,
        batch_tokens=args.max_num_batched_tokens,
        num_drafts=num_drafts,
        stream_interval=args.stream_interval,
        steps_together=args.enable_expert_parallel,
        events=_events(args),
        timing=calibrate(args.model, hardware, args.tensor_parallel_size, num_drafts).timing,
        reports_cached_tokens=args.enable_prompt_tokens_details,
        api_keys=args.api_key or os.environ.get("VLLM_API_KEY", "").split(),
        keep_alive_s=float(os.environ.get("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", 5)),
        transfer=_transfer(args.kv_transfer_config) if args.kv_transfer_config else None,
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m kvferry_engines.sim", allow_abbrev=False)
    add = parser.add_argument
    add("command", choices=["serve"])
    add("model")
    add("--host", default="127.0.0.1")
    add("--port", type=int, default=8000)
    add("--served-model-name", nargs="+")
    add("--api-key", nargs="+")
    add("--kv-transfer-config", type=json.loads)
    add("--max-model-len", type=_token_count, default=_DEFAULT_CONTEXT_TOKENS)
    add("--kv-events-config", type=json.loads, default={})
    add("--speculative-config", type=json.loads, default={})
    add("--prefix-caching-hash-algo")
    add("--max-num-batched-tokens", type=_token_count, default=_DEFAULT_BATCH_TOKENS)
    add("--stream-interval", type=int, default=1)
    add("--max-num-seqs", type=int, default=1024)
    add("--block-size", type=int, default=16)
    add("--num-gpu-blocks-override", type=int)
    add("--tensor-parallel-size", "-tp", type=int, default=1)
    add("--data-parallel-size", "-dp", type=int, default=1)
    for name in ("size-local", "start-rank", "rank"):
        add(f"--data-parallel-{name}", type=int)
    for name in (
        "headless",
        "data-parallel-hybrid-lb",
        "data-parallel-multi-port-external-lb",
        "enable-prompt-tokens-details",
        "enable-expert-parallel",
        "no-enable-prefix-caching",
    ):
        add(f"--{name}", action="store_true")
    return parser


def _token_count(text: str) -> int:
    if text in ("auto", "-1"):
        return _DEFAULT_CONTEXT_TOKENS
    number = text.rstrip("kKmM")
    return int(float(number) * _TOKEN_SUFFIXES[text[len(number) :][:1]])


def _ranks(args: argparse.Namespace) -> range:
    """The global DP ranks that this server answers for, under each load-balancing mode."""
    if args.data_parallel_rank is not None:
        return range(args.data_parallel_rank, args.data_parallel_rank + 1)
    is_node_local = (
        args.data_parallel_hybrid_lb
        or args.data_parallel_multi_port_external_lb
        or args.data_parallel_start_rank
    )
    if is_node_local and args.data_parallel_size_local:
        first = args.data_parallel_start_rank or 0
        return range(first, first + args.data_parallel_size_local)
    return range(args.data_parallel_size)


def _events(args: argparse.Namespace) -> Events | None:
    config = args.kv_events_config
    if not config.get("enable_kv_cache_events"):
        return None
    known = ("endpoint", "replay_endpoint", "topic", "buffer_steps")
    return Events(
        **{name: config[name] for name in known if name in config},
        hashes_with_cbor=args.prefix_caching_hash_algo == "sha256_cbor",
        has_int_hashes=os.environ.get("VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES") != "0",
    )


def _transfer(config: dict[str, Any]) -> Transfer:
    name = config.get("kv_connector") or ""
    extra = config.get("kv_connector_extra_config") or {}
    protocol: Protocol
    host = os.environ.get("VLLM_HOST_IP", "127.0.0.1")
    if name.startswith("MoRIIO"):
        reads = str(extra.get("read_mode")).lower() in ("true", "1")
        protocol = "moriio-read" if reads else "moriio-write"
        host, port = extra.get("host_ip") or host, extra.get("notify_port", 61005)
        lease_s = extra.get("defer_timeout", 60)
    elif name.startswith("Mooncake"):
        protocol, port = "mooncake", config.get("kv_port", 14579)
        lease_s = os.environ.get("VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT", 480)
    else:
        protocol = "push" if "Push" in name or extra.get("transfer_mode") == "push" else "pull"
        host = os.environ.get("VLLM_NIXL_SIDE_CHANNEL_HOST", "127.0.0.1")
        port = os.environ.get("VLLM_NIXL_SIDE_CHANNEL_PORT", 5600)
        lease_s = extra.get("kv_lease_duration", 30)
    proxy = extra.get("proxy_ip")
    return Transfer(
        protocol=protocol,
        is_producer=config.get("kv_role") != "kv_consumer",
        engine_id=str(config.get("engine_id") or uuid.uuid4()),
        host=host,
        port=int(port),
        lease_s=float(lease_s),
        recomputes=config.get("kv_load_failure_policy") == "recompute",
        handshake_port=int(extra.get("handshake_port", 6301)),
        discovery=f"tcp://{proxy}:{extra['proxy_ping_port']}" if proxy else None,
    )
