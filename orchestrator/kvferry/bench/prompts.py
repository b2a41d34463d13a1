"""Turns block ids into prompts, fast enough that the client is never the bottleneck."""

import functools
import random

import xxhash

from kvferry.bench.workloads import BLOCK_TOKENS, Turn

# With its space, each is one token in the usual vocabularies, and in the simulated engine's.
_WORDS = (  # noqa: SIM905
    "the and for you not are all can was one our out day get has him his how man new now old see "
    "two way who boy did its let put say she too use red sun sea map air art bed box car cut dog "
    "end eye far few fun hot job key law low oil own pay run set six ten top war"
).split()
_IDS = range(10_000, 30_000)
_POOL_TOKENS = 1 << 16
_PIECES = 4


@functools.cache
def _pool(is_ids: bool) -> tuple[bytes, int]:
    """Random tokens of one width, and that width."""
    tokens = [f"{number}," for number in _IDS] if is_ids else [f" {word}" for word in _WORDS]
    drawn = random.Random(0).choices(tokens, k=_POOL_TOKENS + BLOCK_TOKENS)
    return "".join(drawn).encode(), len(tokens[0])


def prompt_json(turn: Turn, nonce: int, is_ids: bool) -> bytes:
    """A JSON string, or a list of token ids. Runs with different nonces share no prefix."""
    width = _pool(is_ids)[1]
    blocks = turn.blocks[: -(-turn.num_input_tokens // BLOCK_TOKENS)]
    data = b"".join([_block(block, nonce, is_ids) for block in blocks])
    data = data[: turn.num_input_tokens * width]
    return b"[%b]" % data[:-1] if is_ids else b'"%b"' % data


@functools.lru_cache(maxsize=1 << 14)
def _block(block: int, nonce: int, is_ids: bool) -> bytes:
    """Each 16 bits of the block's hash choose a piece. The first pieces are short."""
    pool, width = _pool(is_ids)
    digest = xxhash.xxh3_64_intdigest(b"%d" % block, nonce)
    lengths = [4] * (_PIECES - 1) + [BLOCK_TOKENS - 4 * (_PIECES - 1)]
    starts = [digest >> 16 * piece & 0xFFFF for piece in range(_PIECES)]
    pieces = zip(starts, lengths, strict=True)
    return b"".join([pool[start * width : (start + length) * width] for start, length in pieces])
