"""Each handoff protocol on real vLLM. A witness answers with its share of wrong cache rows."""

import asyncio
import contextlib
import itertools

import pytest

from tests.support.gateway import CHAT, COMPLETIONS, ask, pin, until
from tests.support.vllm import HOST, NIXL, Engine, free_ports, running
from tests.support.witness import DP2, KVFERRY, prompt, witness

pytestmark = pytest.mark.vllm
exhaustive = pytest.mark.exhaustive
ROLES = ("prefill", "decode")
STOCK = {"kvferry": KVFERRY, "nixl": NIXL, "nixl-push": {"kv_connector": "NixlPushConnector"}}


async def assert_every_pair_of_ranks_hands_off(rig, engines, num_ranks):
    """`engines` are by role. Their own metrics must show that the chosen ranks did the work."""

    def tokens(role, rank, source):
        name, label = "vllm:prompt_tokens_by_source_total", str(rank["rank"])
        return sum(engine.metric(name, source=source, engine=label) for engine in engines[role])

    await rig.all_proved()
    ranks = (await rig.control("GET", "/ranks")).json
    sides = [[rank for rank in ranks if rank["role"] == role] for role in ROLES]
    assert [sorted(rank["rank"] for rank in side) for side in sides] == [[*range(num_ranks)]] * 2
    for p, d in itertools.product(*sides):
        computed, loaded = (
            tokens("prefill", p, "local_compute"),
            tokens("decode", d, "external_kv_transfer"),
        )
        headers = pin(prefill=p["engine"], prefill_rank=p["rank"])
        headers |= pin(decode=d["engine"], decode_rank=d["rank"])
        answer = await rig.post(COMPLETIONS, ask(COMPLETIONS, prompt(700), 3), headers)
        assert answer.text == " 0%" * 3, answer.body
        await until(lambda d=d, at=loaded: tokens("decode", d, "external_kv_transfer") >= at + 699)
        await until(lambda p=p, at=computed: tokens("prefill", p, "local_compute") >= at + 699)
    texts = [bytes(prompt(200)).decode() for _ in range(6)]
    answers = await asyncio.gather(*(rig.post(CHAT, ask(CHAT, t, 3, stream=True)) for t in texts))
    assert all(answer.is_complete and answer.text == " 0%" * 3 for answer in answers)
    refused = await rig.post(COMPLETIONS, ask(COMPLETIONS, prompt(300), 5000))
    assert refused.status == 400
    await rig.settled()
    assert await rig.metric("kvferry_retries_total") == 0
    for engine in engines["prefill"]:
        await until(lambda engine=engine: engine.metric("vllm:kv_cache_usage_perc") == 0, 20)


@contextlib.contextmanager
def started(specs_and_ports):
    with contextlib.ExitStack() as stack:
        engines = {role: [] for role in ROLES}
        for spec, *ports in specs_and_ports:
            engines[spec.role].append(engine := Engine(spec, *ports))
            stack.callback(engine.stop)
        for engine in itertools.chain(*engines.values()):
            engine.wait_until_up()
        yield engines
    for engine in itertools.chain(*engines.values()):
        engine.log.unlink()


async def route_to(rig, engines, connector):
    urls = {role: [engine.url for engine in engines[role]] for role in ROLES}
    await rig.start(connector=connector, warm_up_tokens=1500, probe_timeout=60, **urls)


@exhaustive
@pytest.mark.parametrize("connector", ["kvferry", "nixl", "nixl-push"])
async def test_dp_ranks_behind_one_port(rig, connector):
    flags = (*DP2, "--api-server-count=1")
    with running(*(witness(role, *flags, connector=STOCK[connector]) for role in ROLES)) as pair:
        engines = {role: [engine] for role, engine in zip(ROLES, pair, strict=True)}
        await route_to(rig, engines, connector)
        await assert_every_pair_of_ranks_hands_off(rig, engines, 2)


@exhaustive
@pytest.mark.parametrize("mode", ["external", "hybrid"])
async def test_dp_ranks_behind_a_port_each(rig, mode):
    """Each launch stands for one node of a DP group."""
    launches = []
    for role in ROLES:
        group = (f"--data-parallel-address={HOST}", f"--data-parallel-rpc-port={free_ports()}")
        side_port = free_ports(8)
        for rank in range(2):
            own = [f"--data-parallel-rank={rank}"]
            if mode == "hybrid":
                own = ["--data-parallel-hybrid-lb", "--data-parallel-size-local=1"]
                own.append(f"--data-parallel-start-rank={rank}")
            launches.append((witness(role, *DP2, *group, *own, connector=NIXL), None, side_port))
    with started(launches) as engines:
        await route_to(rig, engines, "nixl")
        await assert_every_pair_of_ranks_hands_off(rig, engines, 2)


@pytest.mark.parametrize(
    ("mode", "num_ranks"),
    [
        ("write", 1),
        pytest.param("read", 1, marks=exhaustive),
        pytest.param("write", 2, marks=exhaustive),
        pytest.param("read", 2, marks=exhaustive),
    ],
)
async def test_stock_moriio_registers_itself_and_hands_off(rig, mode, num_ranks):
    discovery_port, launches = free_ports(), []
    for role in ROLES:
        ports = {f"{name}_port": free_ports(4) for name in ("http", "handshake", "notify")}
        options = {"proxy_ip": HOST, "proxy_ping_port": discovery_port, "host_ip": HOST}
        options |= {"read_mode": mode == "read", "connector": {"kv_connector": "MoRIIOConnector"}}
        flags = (*DP2, "--api-server-count=1") if num_ranks > 1 else ()
        launches.append((witness(role, *flags, **ports, **options), ports["http_port"]))
    with started(launches) as engines:
        await rig.start(discovery_port=discovery_port, probe_timeout=60)
        await until(lambda: len(rig.gateway.fleet.engines) == 2)
        await assert_every_pair_of_ranks_hands_off(rig, engines, num_ranks)
