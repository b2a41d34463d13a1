"""The dashboard and the alerts, against a real Prometheus."""

import json
import re
from contextlib import suppress

import httpx
import pytest
import yaml

from tests.deploy.rigs.programs import ROOT, daemon, require, run
from tests.deploy.rigs.rig import SIM, Rig, router_options, under_load
from tests.support.cli import free_port, wait_for

FOLDER = ROOT / "deploy/monitoring"
RULES = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((FOLDER / "dashboard.json").read_text())["panels"]
READY, OUT = 'kvferry_engine_ready{engine="d"}', "1x4 0x30"
ANSWERED = {'kvferry_requests_total{status="200"}': "0+1000x40"}


def handoffs(fast, slow):
    counts = {"1": fast, "4": fast + slow, "+Inf": fast + slow}
    return {f'kvferry_handoff_seconds_bucket{{le="{le}"}}': f"0+{n}x40" for le, n in counts.items()}


def usage(*shares):
    names = (f'vllm:kv_cache_usage_perc{{pool="decode",engine="{n}"}}' for n in range(len(shares)))
    return {name: f"{share}x40" for name, share in zip(names, shares, strict=True)}


def answered(status, step):
    return ANSWERED | {f'kvferry_requests_total{{status="{status}"}}': f"0+{step}x40"}


# For each alert, series by the minute that fire it at 30 minutes, and a near miss that does not.
CASES = {
    "RouterDown": ({'up{pool="router"}': OUT}, {'up{pool="decode"}': OUT}),
    "NoRoute": ({"kvferry_ready{}": OUT}, {"kvferry_ready{}": "0x40"}),
    "EngineOut": ({READY: OUT}, {READY: "1x25 0x10"}),
    "EngineFlapping": ({READY: "1 0 1 0 1 0 1x30"}, {READY: "0 1 0 1x30"}),
    "PairAvoided": ({"kvferry_pair_healthy{}": OUT}, {"kvferry_pair_healthy{}": "1x27 0x10"}),
    "WrongAnswers": tuple({"kvferry_pair_quarantined{}": v} for v in ("0x29 1x5", "1x20 0x15")),
    "CanariesBehind": tuple({"kvferry_canary_age_seconds{}": v} for v in ("900+60x40", "800x40")),
    "RequestsFailing": (answered(503, 20), answered(503, 5)),
    "Overloaded": (answered(429, 20), answered(400, 20)),
    "StreamsBreaking": tuple(
        {f'kvferry_broken_streams_total{{outcome="{outcome}"}}': "0+1x40"}
        for outcome in ("failed", "resumed")
    ),
    "HandoffsSlow": (handoffs(fast=1, slow=9), handoffs(fast=9, slow=1)),
    "CacheFull": (usage(0.99, 0.97), usage(0.99, 0.5)),
}


@pytest.mark.parametrize("name", [rule["alert"] for rule in RULES])
def test_promtool_finds_that_an_alert_fires_and_a_near_miss_does_not(name, tmp_path):
    require("promtool")
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": s, "values": values} for s, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{name}",alertstate="firing"}})',
                    "eval_time": "30m",
                    "exp_samples": samples,
                }
            ],
        }
        for series, samples in zip(
            CASES[name.removeprefix("Kvferry")], ([{"labels": "{}", "value": 1}], []), strict=True
        )
    ]
    file = tmp_path / "test.yaml"
    file.write_text(json.dumps({"rule_files": [str(FOLDER / "alerts.yaml")], "tests": tests}))
    run("promtool", "test", "rules", file)


def test_prometheus_scrapes_a_deployment_and_every_query_finds_data(tmp_path):
    require("prometheus")
    rig = Rig(tmp_path, SIM | {"router": router_options()}, {"target": "local"})
    files = [str(rig.state / "t/prometheus-targets.json")]
    job = {"job_name": "kvferry", "scrape_interval": "1s", "file_sd_configs": [{"files": files}]}
    config = {"scrape_configs": [job], "rule_files": [str(FOLDER / "alerts.yaml")]}
    (tmp_path / "prometheus.yaml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    words = ["prometheus", f"--config.file={tmp_path}/prometheus.yaml"]
    words += [f"--web.listen-address={address}", f"--storage.tsdb.path={tmp_path}/data"]

    def ask(query):
        query = query.replace("$deployment", "t").replace("$__rate_interval", "2m")
        with suppress(httpx.TransportError):
            reply = prometheus.get("/api/v1/query", params={"query": query})
            assert reply.status_code in (200, 503), reply.text
            found = reply.json()["data"]["result"] if reply.is_success else []
            return [sample for sample in found if sample["value"][1] != "NaN"]
        return []

    queries = {target["expr"] for panel in PANELS for target in panel["targets"]}
    queries |= {
        name for rule in RULES for name in re.findall(r"(?:kvferry_|vllm:)\w+", rule["expr"])
    }
    rig.do("up", "--detach")
    try:
        with (
            daemon(words, tmp_path / "prometheus.log"),
            httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as prometheus,
            rig.client() as client,
            under_load(client),
        ):
            wait_for(lambda: len(ask("up == 1")) == 4)
            rig.kill_while_busy("decode-1")  # Until then, no retry has been counted.
            with suppress(AssertionError):
                wait_for(lambda: all(map(ask, queries)))
            assert [query for query in queries if not ask(query)] == []
    finally:
        rig.run("down")
