import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from kvferry_deploy.refs import Fact, resolve
from kvferry_router.record import EngineRecord
from tests.support.topologies import HEAD, SPLIT, errors, flags_of, only_error, outcome, planned

MODES = [
    None,
    "data-parallel-hybrid-lb",
    "data-parallel-external-lb",
    "data-parallel-multi-port-external-lb",
]


def records(plan, group):
    addresses = dict.fromkeys(Fact, "10.0.0.1")
    return [
        EngineRecord.model_validate_json(resolve(a.record, addresses | process.settled_facts))
        for process in group.processes
        for a in process.admissions
    ]


def test_the_two_roles_get_their_own_identity_side_channel_and_devices():
    plan = planned(HEAD + SPLIT, site="target: local")
    prefill, decode = plan["prefill-0"], plan["decode-0"]
    configs = [json.loads(flags_of(p)["kv-transfer-config"]) for p in (prefill, decode)]
    assert [config["kv_role"] for config in configs] == ["kv_producer", "kv_consumer"]
    assert configs[0]["engine_id"] == "prefill-0-<incarnation>"
    assert [p["env"]["CUDA_VISIBLE_DEVICES"] for p in (prefill, decode)] == ["0", "1"]
    assert flags_of(decode)["host"] == plan["router"]["env"]["KVFERRY_HOST"] == "127.0.0.1"


def test_reads_between_gpus_take_the_fast_path_unless_the_user_says_otherwise():
    name = "UCX_CUDA_IPC_ENABLE_GET_ZCOPY"
    assert planned(HEAD + SPLIT)["decode-0"]["env"][name] == "on"
    assert planned(HEAD + SPLIT + f"env: {{{name}: off}}")["decode-0"]["env"][name] == "off"


def test_only_a_cpu_plan_turns_the_cpu_platform_on():
    assert planned(HEAD.replace("h200", "cpu") + SPLIT)["decode-0"]["env"]["KVFERRY_CPU"] == "1"
    assert "KVFERRY_CPU" in planned(HEAD + SPLIT)["decode-0"]["unset"]


def test_an_aggregated_pool_has_no_connector():
    assert "kv-transfer-config" not in flags_of(planned(HEAD + "aggregated:")["aggregated-0"])


def test_engines_share_a_device_only_when_the_site_says_so():
    assert "engines_per_device" in only_error(HEAD + SPLIT, site="devices: 1").fix
    site = "devices: 1\nengines_per_device: 2"
    for name in ("prefill-0", "decode-0"):
        process = planned(HEAD + SPLIT, site)[name]
        assert process["env"]["CUDA_VISIBLE_DEVICES"] == "0"
        assert flags_of(process)["gpu-memory-utilization"] == "0.45"
    greedy = HEAD + SPLIT + "engine: {gpu-memory-utilization: 0.6}"
    assert "120%" in only_error(greedy, site).cause


def test_engines_that_size_their_cache_from_one_device_start_in_turn():
    site = "devices: 1\nengines_per_device: 2"
    _, prefill, decode = outcome(HEAD + SPLIT, site).plan.processes
    assert (prefill.start_after, decode.start_after) == ((), (prefill.health_url,))
    sized = outcome(HEAD + SPLIT + "engine: {kv-cache-memory-bytes: 4G}", site)
    assert not any(process.start_after for process in sized.plan.processes)


def test_six_ranks_of_tp4_start_at_0_2_and_4():
    plan = planned(HEAD + "aggregated: {tp: 4, dp: 6, engine: {api-server-count: 2}}")
    nodes = [flags_of(plan[f"aggregated-0-node{n}"]) for n in range(3)]
    assert [n.get("data-parallel-start-rank") for n in nodes] == [None, "2", "4"]
    assert [n.get("headless") for n in nodes] == [None, True, True]
    assert [n.get("api-server-count") for n in nodes] == ["2", None, None]
    assert {n["data-parallel-size-local"] for n in nodes} == {"2"}


def test_a_rank_wider_than_a_node_spans_nodes():
    plan = planned(HEAD + "aggregated: {tp: 16}")
    leader, follower = (flags_of(plan[f"aggregated-0-node{n}"]) for n in range(2))
    assert (leader["nnodes"], leader["node-rank"], follower["node-rank"]) == ("2", "0", "1")
    assert follower["headless"] and follower["master-addr"] == "<leader_address>"


def test_side_channels_that_overlap_by_rank_are_refused():
    text = HEAD + (
        "prefill: {dp: 4, env: {VLLM_NIXL_SIDE_CHANNEL_PORT: 5600}}\n"
        "decode: {dp: 2, env: {VLLM_NIXL_SIDE_CHANNEL_PORT: 5602}}\n"
    )
    finding = only_error(text)
    assert "prefill-0 and decode-0 both need port 5602, 5603" in finding.cause
    assert finding.at.line == 4
    assert not errors(text, site="target: slurm\nhosts: [a, b]")


def test_a_router_off_loopback_is_given_a_key_and_the_plan_holds_no_secret():
    plan = outcome(HEAD + "prefill: {dp: 8}\ndecode: {dp: 8}").plan
    assert plan.gateway.listen_address == "0.0.0.0"
    assert "KVFERRY_API_KEY" in plan.router.secrets
    assert not any(set(plan.router.secrets) & set(process.env) for process in plan.processes)


@pytest.mark.parametrize("port", [8000, 8001, 10000, 10002])
def test_engine_ports_keep_clear_of_the_router(port):
    plan = planned(HEAD + SPLIT + f"router: {{port: {port}}}", site="base_port: 10000")
    assert port not in plan["prefill-0"]["ports"] + plan["decode-0"]["ports"]


_pools = st.fixed_dictionaries(
    {
        "replicas": st.integers(1, 3),
        "tp": st.sampled_from([1, 2, 4, 8, 16]),
        "dp": st.sampled_from([1, 2, 3, 4, 6, 8, 16]),
        "engine": st.sampled_from([{mode: True} if mode else {} for mode in MODES]),
    }
)


@settings(derandomize=True, max_examples=80, deadline=None)
@given(_pools, _pools)
def test_every_rank_device_and_port_occurs_once(prefill, decode):
    pools = {"prefill": prefill, "decode": decode}
    result = outcome(json.dumps({"model": "acme/small", "hardware": "h200"} | pools))
    assume(not any(finding.rule == "dp-ranks" for finding in result.findings))
    plan = result.plan
    seats = [(p.host, device) for p in plan.processes for device in p.devices]
    assert len(set(seats)) == sum(p["replicas"] * p["tp"] * p["dp"] for p in pools.values())
    assert len(set(seats)) == len(seats) and max(device for _, device in seats) < 8
    ports = [(p.host, port) for p in plan.processes for port in p.ports.values()]
    assert len(set(ports)) == len(ports)
    for group in plan.groups[1:]:
        spans = [record.ranks for record in records(plan, group)]
        ranks = [rank for s in spans for rank in range(s.first, s.first + s.count)]
        assert ranks == list(range(pools[group.role]["dp"]))
