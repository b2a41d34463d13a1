import logging

import pytest
import uvloop

from tests.support.gateway import Rig


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def rig(caplog):
    async with Rig() as rig:
        yield rig
    crashes = [
        record
        for record in caplog.get_records("call")
        if record.levelno >= logging.ERROR and not record.name.startswith("aiohttp")
    ]
    assert not crashes
