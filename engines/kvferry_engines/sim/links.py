"""A decode rank's calls to the side channels of prefill ranks."""

import asyncio
import contextlib
import json
from collections.abc import Coroutine

import aiohttp
from yarl import URL

from kvferry_engines.sim.tickets import Source

_TIMEOUT = aiohttp.ClientTimeout(total=35, connect=5)


class TransferError(Exception):
    pass


class Links:
    def __init__(self) -> None:
        connector = aiohttp.TCPConnector(limit=0)
        self._session = aiohttp.ClientSession(connector=connector, timeout=_TIMEOUT)
        self._tasks: set[asyncio.Task[bytes]] = set()

    async def fetch(self, source: Source) -> tuple[int, int | None]:
        """The cache and its length in tokens. As in vLLM, an abort does not stop a transfer."""
        task = self._spawn(self._call(source, "fetch"))
        await asyncio.wait([task])  # `shield` would log a failure that follows an abort.
        kv, num_tokens = json.loads(task.result())
        return kv, num_tokens

    async def keep_renewing(self, source: Source, period_s: float) -> None:
        while True:
            with contextlib.suppress(TransferError):
                await self._call(source, "renew")
            await asyncio.sleep(period_s)

    def release(self, source: Source) -> None:
        self._spawn(self._call(source, "release"))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._session.close()

    def _spawn(self, call: Coroutine[None, None, bytes]) -> asyncio.Task[bytes]:
        task = asyncio.create_task(call)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return task

    async def _call(self, source: Source, verb: str) -> bytes:
        url = URL.build(scheme="http", host=source.host, port=source.port, path=f"/{verb}")
        try:
            async with self._session.post(url, params=source.query, raise_for_status=True) as reply:
                return await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise TransferError(f"{verb} from {source.host}:{source.port}: {error}") from error
