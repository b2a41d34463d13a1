"""The time of a placement decision in a large fleet.

python -m benchmarks.router.decision [--ranks 1024] [--prompt-kb 400]
"""

import argparse
import heapq
import random
import statistics
import time

from kvferry_router.core.deadlines import Policy
from kvferry_router.core.fleet import Fleet
from kvferry_router.core.job import Job, Prompt
from kvferry_router.core.prefixes import CHUNK_BYTES, KEY_BYTES
from kvferry_router.core.scheduler import Scheduler
from kvferry_router.record import EngineRecord, Ranks

DP = 8
CACHE_TOKENS = 429_000
TOKEN_BYTES = 4
ANSWER_TOKENS, TOKEN_S = 300, 0.04
# Between the turns of one conversation, for a quiet fleet and for a busy one.
GAPS_S = 200, 20


def fleet_of(num_ranks: int) -> Fleet:
    fleet = Fleet("nixl")
    for number in range(num_ranks // DP):
        role, ranks = ("prefill", "decode")[number % 2], Ranks(count=DP, total=DP)
        record = EngineRecord(role=role, url=f"engine-{number}:80", ranks=ranks)
        engine = fleet.register(f"engine-{number}", record)
        engine.come_up(0)
        engine.breaker.is_open, engine.cache_tokens = False, CACHE_TOKENS
    fleet.refresh()
    return fleet


def decisions(
    num_ranks: int, prompt_bytes: int, num_requests: int, rate: float
) -> list[tuple[float, int]]:
    """For each arrival: the time of its pass, and the other requests that were waiting.

    Conversations share a system prompt. Nine requests in ten are a later turn of one.
    """
    scheduler, draw = Scheduler(fleet_of(num_ranks), Policy(ttft_times=3)), random.Random(0)
    system = draw.randbytes(16 * KEY_BYTES)

    def opening() -> bytes:
        return system + draw.randbytes((prompt_bytes // CHUNK_BYTES - 16) * KEY_BYTES)

    conversations = [opening() for _ in range(num_ranks)]
    due: list[tuple[float, int, Job]] = []
    passes = []
    for number in range(num_requests):
        now_s, which = number / rate, draw.randrange(num_ranks)
        while due and due[0][0] <= now_s:
            at_s, order, job = heapq.heappop(due)
            if job.first_token_s:
                scheduler.note_answer(job, None, ANSWER_TOKENS)
                scheduler.release(job, at_s)
                continue
            if job.prefill:
                scheduler.note_prefilled(job, job.prompt.num_bytes // TOKEN_BYTES, None, at_s)
            scheduler.note_first_token(job, at_s)
            heapq.heappush(due, (at_s + ANSWER_TOKENS * TOKEN_S, order, job))
        is_new = draw.random() < 0.1
        keys = opening() if is_new else conversations[which] + draw.randbytes(4 * KEY_BYTES)
        conversations[which] = keys
        job = Job(Prompt(keys, len(keys) // KEY_BYTES * CHUNK_BYTES), now_s)
        num_waiting, began_s = len(scheduler.waiting), time.perf_counter()
        scheduler.submit(job)
        placed = scheduler.dispatch(now_s)
        passes.append((time.perf_counter() - began_s, num_waiting))
        for each in (each for each in placed if each.decode):
            stay = each.prefill_stay or each.decode_stay
            work_s = 0.1 + 0.02 * (stay.num_chunks - stay.num_hit_chunks)
            heapq.heappush(due, (now_s + work_s, id(each), each))
    return passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--prompt-kb", type=int, default=400)
    parser.add_argument("--requests", type=int, default=30_000)
    args = parser.parse_args()
    for gap_s in GAPS_S:
        rate = args.ranks / gap_s
        passes = decisions(args.ranks, args.prompt_kb * 1000, args.requests, rate)
        times_s, waiting = zip(*passes[len(passes) // 2 :], strict=True)
        cuts = statistics.quantiles([time_s * 1e6 for time_s in times_s], n=100)
        print(
            f"{rate:.0f} requests a second, {statistics.fmean(waiting):.1f} others waiting: "
            f"median {cuts[49]:.0f} µs, p90 {cuts[89]:.0f}, p99 {cuts[98]:.0f}"
        )


if __name__ == "__main__":
    main()
