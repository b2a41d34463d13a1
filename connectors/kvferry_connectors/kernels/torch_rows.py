"""The row kernel in vectorised torch, for the CPU."""

import torch

from kvferry_connectors.kernels.planes import MULTIPLIER, SHIFT, Job, Plane


def run(job: Job) -> None:
    slots = job.slots.long()
    blocks, rows = slots // job.block_rows, slots % job.block_rows
    for plane in map(Plane._make, job.planes.tolist()):
        pages, page_rows = rows // plane.page_rows, rows % plane.page_rows
        starts = blocks * plane.block_stride + pages * plane.page_stride
        starts += page_rows * plane.row_stride + plane.offset
        windows = job.cache.unfold(0, plane.width, 1)  # A row may start at any word.
        if job.packed is None:
            words = windows[starts]
        else:
            first = job.packed + plane.before * job.packed_rows
            words = job.arena[first : first + len(slots) * plane.width].view(-1, plane.width)
            if job.sums is None:
                words.copy_(windows[starts])
            else:
                windows[starts] = words
        if job.sums is not None:
            job.arena[job.sums : job.sums + len(slots)] += _checksums(words, plane.key)


def _checksums(words: torch.Tensor, key: int) -> torch.Tensor:
    columns = torch.arange(key, key + words.shape[1], dtype=torch.int32)
    mixed = (words >> SHIFT).bitwise_and_(2 ** (32 - SHIFT) - 1).bitwise_xor_(words)
    return mixed.mul_(columns * MULTIPLIER | 1).sum(1, dtype=torch.int32)
