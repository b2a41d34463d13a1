"""What a plan gives the router, and how it moves from one plan to the next."""

import json
import random
from dataclasses import replace

import pytest

from kvferry import checks
from kvferry.cli.common import run_checks
from kvferry.files import document
from kvferry.files.site import Site
from kvferry_deploy import changes, codec
from kvferry_deploy.plan import ROUTER, Plan
from kvferry_deploy.supervision.keeper import back_off_s
from kvferry_router.settings import RouterOptions, Settings
from tests.deploy.rigs.programs import ROOT
from tests.support.topologies import HEAD, SPLIT, outcome, planned

SIM = "model: m\nhardware: sim\n" + SPLIT


def test_the_router_follows_the_engines_lease_and_batch_budget():
    transfer = "kv-transfer-config: {kv_connector_extra_config: {kv_lease_duration: 90}}"

    def env(flags, router="{}"):
        return planned(f"{HEAD}{SPLIT}engine: {{{flags}}}\nrouter: {router}")[ROUTER]["env"]

    assert env(transfer)["KVFERRY_LEASE"] == "90"
    assert env(transfer, "{lease: 1m}")["KVFERRY_LEASE"] == "60.0"
    assert env("max-num-batched-tokens: 2048")["KVFERRY_WARM_UP_TOKENS"] == "6144"
    assert env("max-model-len: 4096")["KVFERRY_WARM_UP_TOKENS"] == "4088"
    assert not {"KVFERRY_LEASE", "KVFERRY_WARM_UP_TOKENS"} & planned(SIM)[ROUTER]["env"].keys()


def test_every_router_option_arrives_as_it_was_written(monkeypatch):
    written = RouterOptions().model_dump(mode="json", exclude_none=True)
    written |= {"resume": False, "max_body": "1MiB", "queue_timeout": "250ms"}
    for name, value in planned(f"{SIM}router: {json.dumps(written)}")[ROUTER]["env"].items():
        monkeypatch.setenv(name, value)
    assert dict(RouterOptions(**written)).items() <= dict(Settings()).items()


def test_the_routers_ports_are_its_own_and_it_has_time_to_stop():
    options = "router: {grpc_port: 10001, discovery_port: 10003, shutdown_timeout: 10m}"
    processes = planned(SIM + options)
    assert processes[ROUTER]["ports"] == [8000, 10001, 10003]
    ports = [port for process in processes.values() for port in process["ports"]]
    assert len(set(ports)) == len(ports)
    plan = outcome(SIM + options, "target: slurm").plan
    assert plan.stop_timeout_s > 600 and "--signal=B:TERM@665" in plan.cluster.slurm.options


def test_the_cache_keeps_kernels_apart_by_image_and_is_mounted():
    def triton(image):
        result = outcome(f"{HEAD}{SPLIT}image: {image}", "{target: docker, cache: /jit}")
        assert [(m.path, m.read_only) for m in result.plan.cluster.mounts] == [("/jit", False)]
        return result.plan.processes[1].env["TRITON_CACHE_DIR"][0]

    assert triton("a:1").startswith("/jit/") and triton("a:1") != triton("a:2")


@pytest.mark.parametrize("site", sorted((ROOT / "configs/sites").glob("*.yaml")), ids=str)
def test_an_example_site_has_no_finding_and_its_plan_survives_storage(site):
    name = (
        str(ROOT / "benchmarks/slim-glm.yaml")
        if site.stem == "one-gpu"
        else "dsv41-flash-b200-split"
    )
    result = run_checks(name, site)
    assert [f for f in result.findings if f.at.file == str(site) or f.severity == "error"] == []
    assert codec.loads(Plan, codec.dumps(result.plan)) == result.plan


def test_back_off_doubles_up_to_five_minutes():
    assert [back_off_s(n) for n in (1, 2, 5, 10, 10_000)] == [1, 2, 16, 300, 300]


def compiled(pools, running=None):
    text = json.dumps({"model": "acme/small", "hardware": "h200"} | pools)
    return checks.check(
        document.parse(text.encode(), "t"), Site(target="slurm"), running=running
    ).plan


@pytest.mark.parametrize("seed", range(40))
def test_any_change_ends_at_the_new_plan_and_never_shares_a_device_or_mixes_caches(seed):
    choose = random.Random(seed).choice

    def pools():
        shapes = {
            r: {"replicas": choose([1, 2, 3]), "tp": choose([2, 2, 4])}
            for r in ("prefill", "decode")
        }
        return shapes | {"engine": {"block-size": choose([64, 64, 64, 128])}}

    old = compiled(pools())
    new = compiled(pools(), old)
    running, untouched = list(old.groups), [g for g in old.groups if g in new.groups]
    for _ in range(2 * (len(old.groups) + len(new.groups))):
        step = changes.next_step(running, (), new.groups) or changes.Step()
        running = [group for group in running if group not in step.stop] + list(step.start)
        processes = replace(new, groups=tuple(running)).processes
        seats = [(p.host, held) for p in processes for held in (*p.devices, *p.ports.values())]
        assert len(set(seats)) == len(seats)
        assert len({group.generation for group in running if group.role != ROUTER}) <= 1
        assert all(group in running for group in untouched)
    assert sorted(running, key=new.groups.index) == list(new.groups)
