"""The router's resident memory: with many open streams, over many requests, and with idle readers.

python -m benchmarks.router.memory [--streams 10000] [--requests 200000]
"""

import argparse
import asyncio
import resource
import socket

import uvloop

from benchmarks.router import rig
from benchmarks.router.client import Client, chat_request

_BODY_BYTES = 2000
_CHUNKS = 100
_LIMIT_MIB = 600
_MAX_GROWTH_MIB = 5
_CONNECTIONS = 64
_SPARE_FILES = 60


async def open_streams(router: rig.Router, engines: rig.Fakes, count: int) -> bool:
    """Each stream has carried all of its chunks, which the router keeps in case it must resume."""
    engines.ask("/hold")
    request, clients, answers = chat_request(_BODY_BYTES, _CHUNKS), [], []
    for number in range(count):
        clients.append(await Client.connect(router.port))
        answers.append(asyncio.create_task(clients[-1].send(request)))
        # Or else chunks would pile up and arrive together, which costs the router less.
        while number >= 200 and clients[number - 200].num_chunks < _CHUNKS:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
    while any(client.num_chunks < _CHUNKS for client in clients):  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    num_open, held_mib = sum(not answer.done() for answer in answers), router.rss_mib()
    engines.ask("/let-go")
    await asyncio.gather(*answers)
    for client in clients:
        client.transport.close()
    print(f"{num_open} open streams of {_CHUNKS} chunks: {held_mib:.0f} MiB")
    return num_open == count and held_mib < _LIMIT_MIB


async def many_requests(router: rig.Router, engines: rig.Fakes, count: int) -> bool:
    """No two requests are alike, so that nothing keyed by a prompt can grow unseen."""
    clients = [await Client.connect(router.port) for _ in range(_CONNECTIONS)]
    start, middle, end = chat_request(_BODY_BYTES, 1).partition(b'"content": "')
    readings_mib = []

    async def keep_sending(client: Client) -> None:
        for number in numbers:
            await client.send(b"%b%b%09d%b" % (start, middle, number, end[9:]))

    for tenth in range(10):
        numbers = iter(range(tenth * count // 10, (tenth + 1) * count // 10))
        await asyncio.gather(*map(keep_sending, clients))
        readings_mib.append(router.rss_mib())
    print(f"After each tenth of {count} requests:", *(f"{mib:.1f}" for mib in readings_mib), "MiB")
    return readings_mib[-1] - readings_mib[0] < _MAX_GROWTH_MIB


async def idle_readers(router: rig.Router, engines: rig.Fakes, count: int) -> bool:
    """Clients that never read, of engines that write as fast as they are let."""
    engines.ask("/flood")
    before_mib, connections, readings_mib = router.rss_mib(), [], []
    for _ in range(count):
        connections.append(socket.create_connection(("127.0.0.1", router.port)))
        connections[-1].sendall(chat_request(_BODY_BYTES, 10**9))
    for _ in range(2):
        await asyncio.sleep(10)
        readings_mib.append((router.rss_mib() - before_mib) / count)
    for connection in connections:
        connection.close()
    print(
        f"{count} clients that do not read: {readings_mib[0]:.2f} MiB each after 10 s, and "
        f"{readings_mib[1]:.2f} after 20 s"
    )
    return (readings_mib[1] - readings_mib[0]) * count < _MAX_GROWTH_MIB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=10_000)
    parser.add_argument("--requests", type=int, default=200_000)
    parser.add_argument("--readers", type=int, default=50)
    args = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if args.streams > (most_streams := (most_files - _SPARE_FILES) // 2):
        print(
            f"A stream takes two sockets, so a limit of {most_files} files allows {most_streams}."
        )
        args.streams = most_streams
    scenarios = {
        open_streams: args.streams,
        many_requests: args.requests,
        idle_readers: args.readers,
    }
    verdicts = []
    for scenario, count in scenarios.items():
        if count:
            # The fakes hold their streams open in silence.
            with rig.fakes() as engines, rig.kvferry(engines, stall_timeout="1h") as router:
                verdicts.append(uvloop.run(scenario(router, engines, count)))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    raise SystemExit(main())
