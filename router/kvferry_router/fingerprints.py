"""Fingerprints a request's prompt from its raw bytes, with no tokenizer and no parsing."""

import functools
import re
import struct

from xxhash import xxh3_64_digest

from kvferry_router.body import Body
from kvferry_router.core.job import Prompt
from kvferry_router.core.prefixes import CHUNK_BYTES

# What a chat template puts ahead of the turns, and then the turns.
_PARTS = ("tools", "system", "instructions", "messages", "input", "prompt")
# Prompts share no cache if one of these differs. `model` names the LoRA adapter.
_SEPARATORS = ("model", "cache_salt", "chat_template", "chat_template_kwargs", "reasoning_effort")
_TOKEN_IDS = re.compile(rb"\[[\s\[]*\d")
_PRIORITY_HEADER = re.compile(rb"(?m)^x-vllm-priority: *(-?\d{1,18}) *\r$")
_SLAB_CHUNKS = 64


@functools.cache
def _slicer(num_chunks: int) -> struct.Struct:
    return struct.Struct(f"{CHUNK_BYTES}s" * num_chunks)


def prompt_of(body: Body, header_lines: bytes = b"") -> Prompt:
    fields = body.fields
    parts = [fields[name] for name in _PARTS if name in fields]
    data = parts[0] if len(parts) == 1 else b"".join(parts)
    # The closing bracket or quote is no part of a longer prompt.
    num_chunks = max(len(data) - 1, 0) // CHUNK_BYTES
    keys: list[bytes] = []
    for first in range(0, num_chunks, _SLAB_CHUNKS):
        slicer = _slicer(min(num_chunks - first, _SLAB_CHUNKS))
        keys += map(xxh3_64_digest, slicer.unpack_from(data, first * CHUNK_BYTES))
    if keys:
        separators = [fields.get(name, b"") for name in _SEPARATORS]
        keys[0] = xxh3_64_digest(b"\0".join([*separators, keys[0]]))
    is_ids = "prompt" in fields and _TOKEN_IDS.match(fields["prompt"]) is not None
    return Prompt(b"".join(keys), len(data), is_ids, _limit(body), _priority(body, header_lines))


def _limit(body: Body) -> int | None:
    for name in reversed(body.api.limit_fields):
        if name in body.fields and type(limit := body.get(name)) is int and 0 < limit < 1 << 32:
            return limit
    return None


def _priority(body: Body, header_lines: bytes) -> int:
    """As in vLLM, the header outranks the field."""
    if b"x-vllm-priority" in header_lines and (match := _PRIORITY_HEADER.search(header_lines)):
        return int(match[1])
    priority = body.get("priority") if "priority" in body.fields else 0
    return priority if type(priority) is int else 0
