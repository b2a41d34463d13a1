"""A tokenizer and a language model that need no files.

A token is four bytes of UTF-8, so any engine can decode any id. The model's whole KV cache is one
checksum of the tokens so far: a wrong cache gives a wrong answer, and a prompt followed by part of
its answer gives the rest of that answer.
"""

import codecs
import random
import zlib
from array import array
from collections.abc import Iterable, Sequence

TOKEN_BYTES = 4
VOCABULARY_SIZE = 1 << 32
EOS = 0

_WORDS = "the and sea fog sky far low old red sun bay oar net row map day we go on to by at".split()  # noqa: SIM905
# One character spans two tokens, as in real vocabularies.
_LEAD, _TRAIL = (int.from_bytes(" é語".encode()[at : at + 4], "little") for at in (0, 4))
_OUTPUTS = [*(int.from_bytes(f" {word}".encode(), "little") for word in _WORDS), _LEAD]
_MEAN_ANSWER_TOKENS = 48


def encode(text: str) -> list[int]:
    data = text.encode(errors="replace")
    data += b"\0" * (-len(data) % TOKEN_BYTES)
    return array("I", data).tolist()


def pack(tokens: Sequence[int]) -> bytes:
    return array("I", tokens).tobytes()


def decode(tokens: Sequence[int]) -> str:
    return pack(tokens).replace(b"\0", b"").decode(errors="replace")


def kv_of(tokens: Sequence[int], kv: int = 0) -> int:
    return zlib.crc32(pack(tokens), kv)


def kv_after(token: int, kv: int) -> int:
    return zlib.crc32(token.to_bytes(TOKEN_BYTES, "little"), kv)


def next_token(kv: int, last: int, may_end: bool, noise: random.Random | None) -> int:
    if last == _LEAD:
        return _TRAIL
    draw = noise.getrandbits(32) if noise else (kv * 2654435761 >> 16)
    if may_end and draw // len(_OUTPUTS) % _MEAN_ANSWER_TOKENS == 0:
        return EOS
    return _OUTPUTS[draw % len(_OUTPUTS)]


class Detokenizer:
    """Like vLLM's, it holds back half a character, and enough text to hide a stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = list(stops)
        self._num_held_chars = max(map(len, self._stops), default=1) - 1
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._incomplete = self._held = ""
        self.stop: str | None = None

    def add(self, tokens: Sequence[int], is_last: bool) -> str:
        self._incomplete += self._decoder.decode(pack(tokens).replace(b"\0", b""), is_last)
        if self._decoder.getstate()[0]:
            return ""
        text, self._incomplete = self._held + self._incomplete, ""
        if found := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            end, self.stop = min(found)
            return text[:end]
        end = len(text) if is_last else max(len(text) - self._num_held_chars, 0)
        self._held = text[end:]
        return text[:end]
