"""What the router reads on an engine's `/metrics`. An engine need not publish any of it."""

import contextlib

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from kvferry_router.record import Ranks


def ranks(page: bytes, declared: Ranks) -> Ranks:
    if "count" in declared.model_fields_set:
        return declared
    with contextlib.suppress(ValueError, KeyError):
        indexes = {int(s.labels["engine"]) for s in _samples(page, b"vllm:num_requests_running")}
        total = max(declared.total, max(indexes) + 1)
        return Ranks(first=min(indexes), count=len(indexes), total=total)
    return declared


def cache(page: bytes) -> tuple[int | None, bool]:
    """A rank's cache size in tokens, and whether it caches prefixes."""
    labels = next((sample.labels for sample in _samples(page, b"vllm:cache_config_info")), {})
    size = labels.get("kv_cache_size_tokens", "")
    num_tokens = int(size) if size.isdecimal() else 0
    return num_tokens or None, labels.get("enable_prefix_caching") != "False"


def num_loaded_tokens(page: bytes) -> float | None:
    """Prompt tokens that came by transfer."""
    samples = _samples(page, b"vllm:prompt_tokens_by_source_total")
    loads = [s.value for s in samples if s.labels.get("source") == "external_kv_transfer"]
    return sum(loads) if loads else None


def _samples(page: bytes, name: bytes) -> list[Sample]:
    lines = b"\n".join(line for line in page.splitlines() if line.startswith(name + b"{"))
    try:
        families = list(text_string_to_metric_families(lines.decode()))
    except ValueError:
        return []
    return [sample for family in families for sample in family.samples]
