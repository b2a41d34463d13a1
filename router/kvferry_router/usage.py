"""How many tokens an answer had, read from its last bytes without parsing them."""

import re
from collections.abc import Sequence

# Neither can match inside a JSON string, where the quote would follow a backslash.
_OUTPUT = re.compile(rb'"(?:completion|output)_tokens": ?(\d{1,9})')
_PROMPT = re.compile(rb'"prompt_tokens": ?(\d{1,9})')
_TOKEN_IDS = re.compile(rb'"token_ids": ?\[([^\]]+)\]')
_TAIL_BYTES = 2048


def reported(data: bytes) -> tuple[int | None, int | None]:
    """The prompt's and the answer's tokens, if the end of `data` has a usage."""
    at = data.rfind(b'"usage"', -_TAIL_BYTES)
    if at < 0:
        return None, None
    prompt, output = _PROMPT.search(data, at), _OUTPUT.search(data, at)
    return (int(prompt[1]) if prompt else None), (int(output[1]) if output else None)


def estimated(samples: Sequence[bytes], num_chunks: int) -> int | None:
    """A stream's tokens, from the ids in a few of its chunks."""
    counts = [sum(ids.count(b",") + 1 for ids in _TOKEN_IDS.findall(data)) for data in samples]
    return round(sum(counts) / len(counts) * num_chunks) if any(counts) else None
