"""Whole loads between ranks in one process, over real NIXL and over the stand-in for MoRI."""

import dataclasses
import sys
import types

import msgspec
import pytest
import torch

from kvferry_connectors import peers, settings, source
from kvferry_connectors.messages import Gather
from kvferry_connectors.side_channel import Client
from tests.support import ranks
from tests.support.caches import Record, Shape, random_cache, tokens_of
from tests.support.vllm import free_ports
from tests.support.witness import MORI_STAND_IN, wait_for

RECORDS = Record("mla", (656,), layers=5), Record("indexer", (128, 4), layers=2)
PLAIN, DCP4 = Shape(), Shape(tp=4, dcp=4)


@pytest.fixture(autouse=True)
def _mori_and_loopback(monkeypatch):
    monkeypatch.syspath_prepend(MORI_STAND_IN)
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("UCX_TLS", "tcp,sm,self")


def filled(shape, seed):
    layouts = [shape.layout(RECORDS, rank) for rank in range(shape.tp)]
    return [(layout, random_cache(layout, seed + rank)) for rank, layout in enumerate(layouts)]


def contents(shape, engine, table, num_tokens):
    found = {}
    for layout, cache in engine:
        found |= tokens_of(shape, layout, cache, table, 0, num_tokens)
    return found


@pytest.mark.parametrize("transport", ["nixl", "mori"])
@pytest.mark.parametrize(("prefill", "decode"), [(PLAIN, PLAIN), (PLAIN, DCP4), (DCP4, PLAIN)])
def test_a_prompt_far_larger_than_staging_arrives(transport, prefill, decode):
    sources, targets = filled(prefill, 0), filled(decode, 10)
    theirs, ours = prefill.table(2001, seed=1), decode.table(2001, seed=2)
    with ranks.engines(sources, targets, transport=transport, staging_mib=1) as (engine, loaders):
        order = engine.order(engine.seal(2001, theirs), ours)
        loads = [ranks.load(loader, order) for loader in loaders]
        assert [load.error for load in loads] == [None] * decode.tp
        assert sum(load.bytes_by_kind["indexer"] for load in loads) == 2001 * 2 * 132
        assert set(loads[0].descriptors_by_path) == {"direct" if prefill == decode else "staged"}
        wait_for(lambda: not any(side.staging.used_bytes for side in (*loaders, *engine.sources)))
    assert contents(decode, targets, ours, 2001) == contents(prefill, sources, theirs, 2001)


@pytest.fixture(params=[PLAIN, Shape(block_tokens=32)], ids=["direct", "staged"])
def setup(request):
    decode = request.param
    sources, targets = filled(PLAIN, 0), filled(decode, 10)
    with ranks.engines(sources, targets, True, transport="mori", staging_mib=1) as (
        engine,
        loaders,
    ):
        order = engine.order(engine.seal(1000, PLAIN.table(1000)), decode.table(1000))
        yield types.SimpleNamespace(prefill=engine, loader=loaders[0], order=order, shape=decode)
        assert loaders[0].staging.used_bytes == 0


def test_reused_blocks_fail_the_checksum(setup):
    setup.prefill.sources[0].memory.cache.random_()
    assert ranks.load(setup.loader, setup.order).error.reason == "checksum"


def test_blocks_in_the_wrong_order_fail_the_checksum(setup):
    ids = setup.order.seal.tables[0].ids
    ids[3], ids[4] = ids[4], ids[3]
    assert ranks.load(setup.loader, setup.order).error.reason == "checksum"


def test_blocks_outside_prefills_cache_are_refused(setup):
    setup.order.seal.tables[0].ids[3] = 10**6
    assert ranks.load(setup.loader, setup.order).error.reason == "layout"


def test_a_seal_that_does_not_fit_prefill_is_refused(setup):
    for change in ({"tables": []}, {"offset": 2**30}, {"num_tokens": 5000}):
        seal = msgspec.structs.replace(setup.order.seal, **change)
        order = dataclasses.replace(setup.order, seal=seal)
        assert ranks.load(setup.loader, order).error.reason == "layout"
    assert ranks.load(setup.loader, setup.order).error is None


def test_a_failed_read_fails_the_load_and_the_next_load_connects_again(setup):
    nic = setup.prefill.ranks[0].transport.engine._nic
    registered, nic.memories = nic.memories, {}
    assert ranks.load(setup.loader, setup.order).error.reason == "transport"
    nic.memories = registered
    assert ranks.load(setup.loader, setup.order).error is None


def test_an_absent_prefill_engine_fails_the_load(setup, monkeypatch):
    monkeypatch.setattr(peers, "CONNECT_TIMEOUT_S", 0.1)
    order = dataclasses.replace(setup.order, address=f"tcp://127.0.0.1:{free_ports()}")
    assert ranks.load(setup.loader, order).error.reason == "unreachable"


def test_the_rest_of_the_last_block_holds_no_stale_bytes_of_decodes(setup):
    layout, table = setup.shape.layout(RECORDS, 0), setup.order.want.tables[0]
    stale = tokens_of(setup.shape, layout, setup.loader.memory.cache, table, 1000, 1024)
    assert ranks.load(setup.loader, setup.order).error is None
    now = tokens_of(setup.shape, layout, setup.loader.memory.cache, table, 1000, 1024)
    assert len(stale) == 24 * 7 and not stale.items() & now.items()


def test_staging_held_by_a_reader_that_died_is_taken_back(setup, monkeypatch):
    monkeypatch.setattr(source, "HOLD_S", 0.5)
    rank = setup.prefill.sources[0]
    reader = Client(rank.server.address, queue_until_connected=True)
    reader.ask(Gather(0, [(0, torch.zeros(300, dtype=torch.int32).numpy().tobytes())]))
    wait_for(lambda: reader.reply_to(0))
    reader.close()
    wait_for(lambda: rank.staging.used_bytes == 0)


def test_another_vllm_version_is_refused_by_name(monkeypatch):
    settings.require_supported_vllm("0.36.0+cu130")
    monkeypatch.setitem(sys.modules, "vllm", types.SimpleNamespace(__version__="0.35.1"))
    for name in [name for name in sys.modules if name.startswith("kvferry_connectors.engine")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delitem(sys.modules, "kvferry_connectors.connector", raising=False)
    with pytest.raises(RuntimeError, match=r"supports vLLM 0\.36\.0, and this is vLLM 0\.35\.1"):
        import kvferry_connectors.connector  # noqa: F401


def test_a_misspelt_setting_is_refused_and_the_default_arena_is_256_mib():
    with pytest.raises(ValueError, match=r"unknown field `staging_mb`.*staging_mib"):
        settings.parse({"staging_mb": 8})
    assert (settings.parse({}).staging_mib << 20) + source.SEAL_AREA_BYTES == 256 << 20
