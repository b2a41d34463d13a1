"""The connector's ranks without vLLM around them."""

import contextlib

import torch

from kvferry_connectors.leases import Leases
from kvferry_connectors.loader import Order
from kvferry_connectors.plan import Want
from kvferry_connectors.rank import Rank
from kvferry_connectors.seal import Seal
from kvferry_connectors.settings import Settings

HOST = "127.0.0.1"


class Prefill:
    """One engine: a rank for each (layout, cache), and its front desk."""

    def __init__(self, ranks, settings):
        self.ranks = [Rank(layout, cache, settings, HOST, serves=True) for layout, cache in ranks]
        self.sources, infos = zip(*(rank.serve() for rank in self.ranks), strict=True)
        self.leases = Leases(HOST, "*", list(infos), renewal_s=20)

    def seal(self, num_tokens, table):
        seal = Seal(num_tokens, [table], offset=512, salt=77)
        for source in self.sources:
            source.seal(seal)
            source.memory.wait()
        return seal

    def order(self, seal, table, start=0, name="request"):
        want = Want(start, seal.num_tokens, [table])
        return Order(name, self.leases.server.address, self.leases.incarnation, seal, want)

    def close(self):
        for part in (self.leases.server, *self.sources, *(rank.transport for rank in self.ranks)):
            part.close()


@contextlib.contextmanager
def engines(prefill_ranks, decode_ranks, zero_tails=False, **settings):
    """A `Prefill`, and a loader for each decode rank."""
    with contextlib.ExitStack() as stack:
        prefill = Prefill(prefill_ranks, Settings(**settings))
        stack.callback(prefill.close)
        loaders = []
        for index, (layout, cache) in enumerate(decode_ranks):
            rank = Rank(layout, cache, Settings(**settings), HOST, serves=False)
            stack.callback(rank.transport.close)
            loaders.append(rank.load(index, zero_tails))
            stack.callback(loaders[-1].close)
        yield prefill, loaders


def load(loader, order):
    loader.start(order)
    (done,) = loader.finished(wait_s=120)
    return done


def carry_out(piece, source, target):
    """What the loader and a transport do with a piece. Both sides' checksums must agree."""
    for source_offset, offset, size in [] if piece.runs is None else piece.runs:
        target.cache[offset : offset + size] = source.cache[source_offset : source_offset + size]
    for part in piece.parts:
        sums, size = 1 << 20, 4 * len(part.slots)
        source.fill(sums, size, 0)
        target.fill(sums, size, 0)
        source.checksum(part.link.source, part.source_slots, sums)
        if piece.runs is None:
            source.gather(part.link.source, part.source_slots, 0)
            target.arena[: part.packed_bytes] = source.arena[: part.packed_bytes]
            target.scatter(part.link.target, part.slots, 0, sums)
        else:
            target.checksum(part.link.target, part.slots, sums)
        assert torch.equal(source.arena[sums : sums + size], target.arena[sums : sums + size])
