"""Times and verifies resharding between processes that each hold one rank's GLM-5.2 caches.

Usage: python -m benchmarks.transfer.ranks [--tokens N] [--device cpu]
NCCL wants a GPU for each rank, so this is how DCP is measured on one. All blocks are scattered.
"""

import argparse
import dataclasses
import multiprocessing
import statistics
import time
from multiprocessing.connection import Connection

import torch

from kvferry_connectors.layout import Cache, Table
from kvferry_connectors.loader import Order
from kvferry_connectors.rank import Rank
from kvferry_connectors.settings import Settings
from tests.support import ranks
from tests.support.caches import GLM, Shape, random_cache

REPEATS = 15
CASES = {
    "1 rank": Shape(),
    "1 rank, layer-major": Shape(block_major=False),
    "4 ranks, no DCP": Shape(tp=4),
    "4 ranks, DCP4 by 1": Shape(tp=4, dcp=4),
}


def sized(shape: Shape, num_tokens: int) -> Shape:
    return dataclasses.replace(shape, num_blocks=num_tokens // shape.block_tokens * 3 // 2 + 2)


def rows_of(memory: torch.Tensor, cache: Cache, table: Table) -> torch.Tensor:
    """A rank's rows in order, worked out apart from the connector's plan and kernels."""
    size = max(table.ids) + 1, cache.block_bytes
    pages = memory.as_strided(size, (cache.block_stride, 1), cache.offset)[table.ids]
    planes = pages[:, : cache.page_rows * sum(cache.plane_bytes)].split(
        [cache.page_rows * width for width in cache.plane_bytes], dim=1
    )
    return torch.cat([p.reshape(len(pages) * cache.page_rows, -1) for p in planes], dim=1)


def decode_rank(index: int, pipe: Connection, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    theirs = sized(Shape(), options.tokens).layout(GLM, 0)
    truth = random_cache(theirs, 0, options.device)  # The same seed as prefill's.
    for shape in (sized(shape, options.tokens) for shape in CASES.values() if index < shape.tp):
        layout = shape.layout(GLM, index)
        cache = random_cache(layout, 1, options.device)
        rank = Rank(layout, cache, Settings(staging_mib=options.staging_mib), ranks.HOST, False)
        loader = rank.load(index, zero_tails=False)
        pipe.send("ready")
        while isinstance(order := pipe.recv(), Order):
            pipe.send((ranks.load(loader, order).error, time.monotonic()))
            tables = order.seal.tables[0], order.want.tables[0]
        pipe.send(
            all(
                torch.equal(
                    rows_of(truth, source, tables[0])[index % shape.dcp :: shape.dcp],
                    rows_of(cache, target, tables[1]),
                )
                for source, target in zip(
                    theirs.groups[0].caches, layout.groups[0].caches, strict=True
                )
            )
        )
        loader.close()
        rank.transport.close()


def time_case(order: Order, pipes: list[Connection]) -> tuple[float, bool]:
    """The median time until the last rank has checked its rows, and whether all are exact."""
    times = []
    for _ in range(REPEATS):
        began = time.monotonic()
        for pipe in pipes:
            pipe.send(order)
        errors, ends = zip(*[pipe.recv() for pipe in pipes], strict=True)
        if any(errors):
            raise SystemExit(f"A load failed: {errors}")
        times.append(max(ends) - began)
    for pipe in pipes:
        pipe.send("verify")
    return statistics.median(times), all([pipe.recv() for pipe in pipes])  # noqa: C419


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768, help="a multiple of 256")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--staging-mib", type=int, default=Settings().staging_mib)
    options = parser.parse_args()
    context, pipes = multiprocessing.get_context("spawn"), []
    for index in range(4):
        here, there = context.Pipe()
        context.Process(target=decode_rank, args=(index, there, options), daemon=True).start()
        there.close()
        pipes.append(here)
    source = sized(Shape(), options.tokens)
    layout, settings = source.layout(GLM, 0), Settings(staging_mib=options.staging_mib)
    prefill = ranks.Prefill([(layout, random_cache(layout, 0, options.device))], settings)
    seal = prefill.seal(options.tokens, source.table(options.tokens, seed=1))
    unready = pipes
    for name, shape in CASES.items():
        for pipe in unready:
            pipe.recv()
        order = prefill.order(seal, sized(shape, options.tokens).table(options.tokens, seed=2))
        seconds, exact = time_case(order, unready := pipes[: shape.tp])
        if not exact:
            raise SystemExit(f"{name}: decode's rows differ from prefill's")
        print(f"{name}: {seconds * 1e3:.2f} ms, byte-exact", flush=True)
    prefill.close()


if __name__ == "__main__":
    main()
