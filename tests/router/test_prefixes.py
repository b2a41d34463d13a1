"""The prefix index against a naive one, and the fingerprints that go into it."""

import json
import random
from collections import OrderedDict

import pytest

from kvferry_router import apis
from kvferry_router.body import Body
from kvferry_router.core.prefixes import KEY_BYTES, Cache, Capacity, Index
from kvferry_router.fingerprints import prompt_of

CHUNK_TOKENS = 100


def keys_of(chunks):
    return b"".join(chunk.to_bytes(KEY_BYTES) for chunk in chunks)


def prompts(rng):
    """Each starts with some of an earlier one."""
    seen = [()]
    while True:
        earlier = rng.choice(seen[-12:])
        kept = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])]
        seen.append((*kept[:30], *(rng.randrange(3) for _ in range(rng.randint(1, 8)))))
        yield seen[-1]


def nodes_of(index):
    found = [index.root]
    for node in found:
        found += node.children.values()
    return found[1:]


@pytest.mark.parametrize("seed", range(30))
def test_it_predicts_what_an_lru_cache_of_blocks_holds(seed):
    rng, index, size = random.Random(seed), Index(), 60
    # Half a chunk over, as the index drops a chunk that only just fits.
    room = (size + 0.5) * CHUNK_TOKENS
    ranks = {Cache(index, Capacity(room, room)): OrderedDict() for _ in range(3)}
    for chunks, _ in zip(prompts(rng), range(300), strict=False):
        keys = keys_of(chunks)
        prefixes = [chunks[: depth + 1] for depth in range(len(chunks))]
        for cache, blocks in ranks.items():
            assert cache.held(index.match(keys))[0] == sum(p in blocks for p in prefixes)
        cache, blocks = rng.choice(list(ranks.items()))
        cache.settle(cache.store(keys, CHUNK_TOKENS, index.match(keys)), CHUNK_TOKENS, 0)
        for prefix in reversed(prefixes):
            blocks[prefix] = None
            blocks.move_to_end(prefix)
        while len(blocks) > size:
            blocks.popitem(last=False)


@pytest.mark.parametrize("seed", range(60))
def test_whatever_happens_its_memory_is_bounded_by_the_caches_and_all_comes_back(seed):
    rng, index, size = random.Random(seed), Index(), 50 * CHUNK_TOKENS
    caches, running = [Cache(index, Capacity(size, size)) for _ in range(3)], []
    for chunks, _ in zip(prompts(rng), range(400), strict=False):
        cache, keys = rng.choice(caches), keys_of(chunks)
        running.append((cache, cache.store(keys, CHUNK_TOKENS, index.match(keys))))
        while running and rng.random() < 0.5:
            cache, copy = running.pop(rng.randrange(len(running)))
            match rng.randrange(6):
                case 0:
                    cache.shorten(copy, rng.randint(0, copy.end))
                case 1:
                    cache.cut(copy.leaf, rng.randint(0, copy.end))
                case _:
                    cache.settle(copy, CHUNK_TOKENS, rng.choice([0, 30, 500]))
        nodes = nodes_of(index)
        assert all(len(n.keys) == (n.end - n.start) * KEY_BYTES > 0 for n in nodes)
        assert all(node.start == node.parent.end for node in nodes)
        assert sum(node.end - node.start for node in nodes) <= 2 * len(caches) * 50
        assert all(cache.num_tokens <= size for cache in caches)
    for cache in caches:
        cache.clear()
    assert not nodes_of(index)


def fingerprints(**fields):
    return prompt_of(Body.parse(apis.CHAT, json.dumps(fields).encode())).keys


def test_a_later_turn_extends_the_fingerprints_of_an_earlier_one():
    turns = [{"role": "user", "content": f"turn {n} " * 300} for n in range(3)]
    first, later = fingerprints(messages=turns[:2]), fingerprints(top_p=0.5, messages=turns)
    assert first and later.startswith(first) and later != first


@pytest.mark.parametrize("field", ["cache_salt", "model"])
def test_tenants_and_adapters_share_no_prefix(field):
    turns = [{"role": "user", "content": "the same words " * 300}]
    one, other = (fingerprints(messages=turns, **{field: name}) for name in "ab")
    cache = Cache(Index(), Capacity())
    cache.store(one, CHUNK_TOKENS, [])
    assert cache.index.match(one) and not cache.index.match(other)
