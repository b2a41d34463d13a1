import random

import pytest

from kvferry_router.core.prefixes import KEY_BYTES
from kvferry_router.core.sharing import Sharing


def num_distinct_chunks(prompts):
    return len(
        {keys[:end] for keys in prompts for end in range(KEY_BYTES, len(keys) + 1, KEY_BYTES)}
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_room_taken_is_that_of_the_distinct_chunks(seed):
    rng, sharing, running, taken = random.Random(seed), Sharing(), [], 0
    chunks = [bytes(KEY_BYTES - 1) + bytes([n]) for n in range(2)]
    for _ in range(500):
        if len(running) > rng.randrange(12):
            keys = running.pop(rng.randrange(len(running)))
            taken -= 3 * len(keys) // KEY_BYTES - sharing.remove(keys)
        else:
            keys = b"".join(rng.choices(chunks, (4, 1), k=rng.randrange(9)))
            foreseen = sharing.saving(keys, 3)
            assert sharing.add(keys, 3) == foreseen
            running.append(keys)
            taken += 3 * len(keys) // KEY_BYTES - foreseen
        assert taken == 3 * num_distinct_chunks(running)
