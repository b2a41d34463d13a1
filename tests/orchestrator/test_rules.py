"""Each rule has topologies that trip it and near misses that do not, as keys and as raw flags."""

import json
from copy import deepcopy
from dataclasses import dataclass, field

import pytest

from kvferry.checks import RULES
from kvferry.checks.registry import Stage
from kvferry.flags.values import command_line, merged
from tests.support.topologies import outcome

GLM, V3 = "zai-org/GLM-5.2-FP8", "deepseek-ai/DeepSeek-V3"
DENSE = "<a folder with a dense model>"
MTP = {"method": "mtp", "num_speculative_tokens": 3}
DSPARK = {"method": "dspark", "num_speculative_tokens": 5}
I = "cp-kv-cache-interleave-size"  # noqa: E741
LEN, UTIL, SPEC = "max-model-len", "gpu-memory-utilization", "speculative-config"
BATCH, SEQS = "max-num-batched-tokens", "max-num-seqs"


def split(model, hardware, pool, **top):
    pools = {"prefill": pool, "decode": pool}
    return {"model": model, "hardware": hardware, "engine": {LEN: 8192}} | pools | top


def whole(model, hardware, pool, **top):
    return {"model": model, "hardware": hardware, "aggregated": pool} | top


H200 = split(GLM, "h200", {"tp": 8}, connector="nixl")
B200 = H200 | {"hardware": "b200"}
OURS = H200 | {"connector": "kvferry"}
PUSH = H200 | {"connector": "nixl-push"}
AMD = split(GLM, "mi355x", {"dp": 8, "ep": True}, connector="moriio")
AMD_TP = split(GLM, "mi355x", {"tp": 8, "engine": {"block-size": 64}}, connector="moriio")
V4 = split("DeepSeek-V4-Flash", "b200", {"tp": 4}, connector="nixl")
V4_AMD = V4 | {"hardware": "mi355x", "connector": "moriio"}
V41 = whole("DeepSeek-V4.1-Flash", "b200", {"tp": 2}) | {
    "engine": {"engram-config": {"cpu_offload": True}, BATCH: 4096}
}
V41_SPLIT = split("DeepSeek-V4.1-Flash", "b200", {"tp": 4}, connector="nixl")
NPU = whole("DeepSeek-V4-Flash-W8A8", "910c", {"tp": 4, "dp": 4, "ep": True})
NPU_SPLIT = split("DeepSeek-V4-Flash-W8A8", "910c", {"tp": 4, "dp": 4, "ep": True})
RTX = whole("GLM-5.2-NVFP4-REAP-504B", "rtx6000", {"tp": 4, "dcp": 4}, build="b12x-df8ad3b") | {
    "engine": {LEN: 8192, SPEC: MTP, UTIL: 0.95}
}
SMALL = split(DENSE, "h200", {}, connector="nixl") | {"engine": {}}


def top(flags):
    return {"engine": flags}


def p(flags=None, **keys):
    return {"prefill": keys | {"engine": flags or {}}}


def d(flags=None, **keys):
    return {"decode": keys | {"engine": flags or {}}}


def a(**keys):
    return {"aggregated": keys}


def env(**variables):
    return {"env": variables}


def transfer(**config):
    return {"kv-transfer-config": config}


def extra(**options):
    return transfer(kv_connector_extra_config=options)


@dataclass
class Case:
    rule: str
    base: dict
    trips: dict
    near_miss: dict = field(default_factory=dict)
    severity: str = "error"
    site: str | None = None
    near_site: str | None = None


def warns(*args, **options):
    return Case(*args, severity="warning", **options)


EP32 = p(dp=32) | d(dp=32)
CASES = [
    Case("flag-name", H200, top({"max-num-sequences": 4}), top({SEQS: 4})),
    warns("flag-name", RTX, top({"b12x-turbo": True})),
    Case("flag-value", H200, top({UTIL: 90}), top({UTIL: 0.9})),
    Case("flag-value", H200, top({"dtype": "bf16"}), top({"dtype": "bfloat16"})),
    Case("managed", H200, d({"data-parallel-start-rank": 0}), d({"api-server-count": 1})),
    Case("managed", H200, env(CUDA_VISIBLE_DEVICES="0"), env(CUDA_MODULE_LOADING="LAZY")),
    Case("size", H200, d(replicas=2049), d(replicas=3)),
    Case("dp-ranks", H200, d(tp=4, dp=3), d(tp=4, dp=6)),
    Case("ports", SMALL, top({"port": 9000}), d({"port": 9000})),
    Case("router-address", H200, {"router": {"host": "localhost"}}, {"router": {"host": "::"}}),
    Case(
        "shared-device",
        SMALL,
        top({UTIL: 0.6}),
        top({UTIL: 0.5}),
        site="{devices: 1, engines_per_device: 2}",
    ),
    Case("R1", NPU, a(dp=8), site="target: local"),
    warns("R1", NPU, a(dp=2), a(tp=8, dp=2)),
    Case(
        "R2",
        NPU,
        top({"api-server-count": 4}),
        merged(top({"api-server-count": 4}), a(tp=16, dp=1)),
    ),
    Case("R4", AMD | {"build": "mad-pr176", "image": "mine:1"}, EP32, p(dp=16) | d(dp=16)),
    warns(
        "R4", AMD | EP32, {"build": "vllm-0.26.0"} | p(ep=True, dp=32), {"build": "mad-094820b5d"}
    ),
    Case("R5", AMD | {"build": "vllm-0.23.0"}, {"patches": "none"}, {"patches": "auto"}),
    warns("R5", AMD, {"image": "mine:1"}, {"image": "mine:1", "build": "vllm-0.24.0"}),
    Case("R6", H200, d({"kv-cache-dtype": "auto"}), d({"kv-cache-dtype": "fp8_ds_mla"})),
    Case("R6", B200, d({"kv-cache-dtype": "fp8_ds_mla"}), d({"kv-cache-dtype": "fp8_e4m3"})),
    Case(
        "R6", H200, d({SPEC: MTP}), d({SPEC: MTP}) | p({SPEC: MTP | {"num_speculative_tokens": 1}})
    ),
    Case(
        "R6",
        H200,
        d({SPEC: {"method": "eagle3", "model": "a/draft"}}),
        d({SPEC: {"method": "ngram"}}),
    ),
    Case("R6", H200, d({"spec-method": "mtp"}), top({"spec-method": "mtp"})),
    Case("R6", merged(V41_SPLIT, top({SPEC: DSPARK})), p({SPEC: {"num_speculative_tokens": 1}})),
    Case(
        "R7",
        H200,
        env(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True"),
        env(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True") | top({"enable-sleep-mode": True}),
    ),
    Case("R7", AMD, env(PYTORCH_HIP_ALLOC_CONF="expandable_segments:True")),
    warns("R8", AMD, d({BATCH: 4096}), p({BATCH: 4096})),
    warns("R8", AMD, d({"enforce-eager": True}), p({"enforce-eager": True})),
    warns("R9", AMD, env(VLLM_MORIIO_NUM_WORKERS=4), top(extra(num_workers=4))),
    Case("moriio-ranks", AMD | {"build": "0.26.0"}, {"connector": "moriio-read"}),
    Case("moriio-ranks", AMD | {"build": "0.26.0"}, d(dp=16), d(dp=16) | {"build": "0.36.0"}),
    Case("R11", RTX, env(VLLM_DCP_SHARD_DRAFT=0), env(VLLM_DCP_SHARD_DRAFT=0) | a(dcp=1)),
    warns("R11", H200, env(VLLM_DCP_GLOBAL_TOPK=1)),
    Case("R12", RTX, {"patches": "none"}, {"patches": "none", "build": "b12x-df8ad3b-mtpdcpfix"}),
    Case("R12", RTX, {"patches": ["auto", "mtp-topk"]}, {"patches": ["mtp-topk-scores"]}),
    warns("R12", AMD, {"patches": ["rocm-invalid-token"]}),
    warns(
        "R13",
        RTX,
        top({SEQS: 8, "max-cudagraph-capture-size": 31}),
        top({SEQS: 8, "max-cudagraph-capture-size": 32}),
    ),
    Case("R14", V41, top({BATCH: 16384}), top({BATCH: 16384, LEN: 65536})),
    Case("R14", V41, top({SEQS: 8}), top({SEQS: 16})),
    Case(
        "R15",
        NPU,
        env(LD_PRELOAD="/usr/lib/aarch64-linux-gnu/libjemalloc.so.2"),
        {"image": "ascend/vllm-ascend:v0.23.0rc1-a3"},
    ),
    Case("R16", NPU_SPLIT, p(transfer(kv_port=30000)), p(transfer(kv_port=36500))),
    warns(
        "R17",
        H200,
        {},
        site="{target: slurm, hosts: [a, b]}",
        near_site="{target: slurm, hosts: [a, b], interface: eth0}",
    ),
    Case("R18", NPU | {"ready_timeout": "40m"}, a(tp=16, dp=1)),
    Case(
        "R18",
        H200,
        env(VLLM_ENGINE_READY_TIMEOUT_S=7200),
        env(VLLM_ENGINE_READY_TIMEOUT_S=7200) | {"ready_timeout": "2h"},
    ),
    Case("R21", H200, {"image": "PRLINK_PLACEHOLDER"}),
    Case("R21", H200, top({"download-dir": "<models>/x"}), top({"chat-template": "<s>"})),
    Case("R21", H200, env(PEER="10.xx.xx.1"), env(NOTE="$(date) a <b>c</b>")),
    Case("R21", H200, {"model": "${MODEL_DIR}/glm"}),
    Case("same-tokens", H200, p({"chat-template": "a.jinja"}), p({"tool-call-parser": "hermes"})),
    Case("same-lease", H200, p(extra(kv_lease_duration=60)), top(extra(kv_lease_duration=60))),
    warns("same-context", H200, p({LEN: 4096}), d({LEN: 4096})),
    Case("dcp", H200, d(dcp=3), d(dcp=8)),
    Case("dcp", H200, d(dcp=4), d(dcp=4, tp=4, dp=2)),
    Case("dcp", V4, d(dcp=4)),
    Case("dcp", H200, p({I: 48}, dcp=8) | d({I: 48}, dcp=8), p({I: 16}, dcp=8) | d({I: 16}, dcp=8)),
    Case("mtp-interleave", merged(B200, p(dcp=8) | d(dcp=8) | top({SPEC: MTP})), {}, top({I: 1})),
    Case("mtp-interleave", merged(H200, d(dcp=8) | top({SPEC: MTP})), {"hardware": "b200"}),
    Case("scrambled-dcp", H200, d({I: 1}, dcp=8), d({I: 64}, dcp=8)),
    Case("scrambled-dcp", H200, d(dcp=8) | top({I: 1}), p(dcp=8) | d(dcp=8) | top({I: 1})),
    Case("scrambled-dcp", H200, p({I: 1}, dcp=8) | d(dcp=8), p({I: 1}) | d(dcp=8)),
    Case("scrambled-dcp", PUSH, d({I: 64}, dcp=8), p(dcp=8) | d(dcp=8)),
    Case("scrambled-dcp", merged(H200, d({I: 1}, dcp=8)), {}, {"connector": "kvferry"}),
    Case(
        "kvferry-features",
        OURS,
        top({"enable-sleep-mode": True}),
        top({"enable-sleep-mode": False}),
    ),
    Case("kvferry-features", OURS, top(extra(backends=["UCX"])), top(extra(staging_mib=64))),
    Case("kvferry-features", OURS, top(transfer(enable_kv_checksum=True))),
    Case(
        "kvferry-features",
        OURS | {"hardware": "gb200"},
        top({"block-size": 128}),
        top({"block-size": 64}),
    ),
    Case(
        "whole-pages",
        merged(OURS | {"hardware": "b200"}, d(dcp=4)),
        top({"kv-cache-dtype": "nvfp4_ds_mla"}),
    ),
    Case("whole-pages", AMD_TP | {"connector": "kvferry"}, d({I: 1}, dcp=8), d({I: 64}, dcp=8)),
    Case("whole-pages", AMD_TP | {"connector": "kvferry"}, d({"block-size": 128})),
    Case("pipeline", OURS, d(pp=2), p(pp=2)),
    Case("block-size", H200, d({"block-size": 128}), d({"block-size": 64})),
    Case(
        "block-size",
        merged(SMALL, p({"block-size": 32})),
        d({"block-size": 16}),
        d({"block-size": 64}),
    ),
    Case("pipeline", H200, d(pp=2), p(pp=2)),
    Case("pipeline", V4, p(pp=2), p(dp=2)),
    Case("moriio-layout", AMD_TP, d({I: 1}, dcp=8), d({I: 64}, dcp=8)),
    Case("moriio-layout", merged(AMD_TP, d(dcp=8)), {"connector": "moriio-read"}),
    Case("moriio-layout", merged(V4_AMD, top({SPEC: MTP})), {}, {"connector": "moriio-read"}),
    Case("moriio-layout", V4_AMD | {"model": "DeepSeek-V4.1-Flash"}, {"connector": "moriio-read"}),
    Case(
        "transfer-config",
        H200,
        top(transfer(kv_connector="MoRIIOConnector")),
        top(transfer(kv_connector="NixlConnector", kv_role="kv_both")),
    ),
    Case("transfer-config", AMD, top(extra(read_mode=True)), {"connector": "moriio-read"}),
    Case(
        "transfer-config",
        H200,
        top(transfer(kv_role="kv_producer")),
        p(transfer(kv_role="kv_producer")),
    ),
    Case(
        "transfer-config",
        NPU_SPLIT,
        top(extra(decode={"dp_size": 16})),
        top(extra(decode={"dp_size": 4})),
    ),
    Case("push-nodes", PUSH, p(dp=2), p({"data-parallel-hybrid-lb": True}, dp=2)),
    Case("build", V41, {"build": "vllm-0.26.0"}, {"build": "vllm-nightly-0961bbae"}),
    Case("build", AMD, {"build": "mad-pr176"}, {"build": "mad-pr176", "image": "mine:1"}),
    warns(
        "build",
        H200,
        {"image": "mine:1"},
        {"image": "mirror.example/vllm/vllm-openai:v0.36.0-cu129"},
    ),
    Case("quantization", V4, {"model": "DeepSeek-V4-Flash-W8A8"}),
    warns("quantization", H200 | {"model": "GLM-5.2-NVFP4"}, {}, {"hardware": "b200"}),
    Case("model-shape", H200, d(tp=24), d(tp=16)),
    Case("model-shape", SMALL, d(ep=True), d(dp=2)),
    Case("model-shape", V41, top({SPEC: MTP}), top({SPEC: DSPARK})),
    Case("limits", split(V3, "b200", {"tp": 8}), top({LEN: 163841}), top({LEN: 163840})),
    Case("limits", H200, d({BATCH: 32, SEQS: 64}), d({BATCH: 64, SEQS: 64})),
    Case("weights", H200, d(tp=4), d(tp=4, dp=2)),
    Case(
        "context-fits",
        merged(AMD | {"hardware": "mi300x"}, top({UTIL: 0.8})),
        top({LEN: "1M"}),
        top({LEN: 65536}),
    ),
    warns(
        "context-fits",
        merged(AMD | {"hardware": "mi300x"}, top({UTIL: 0.8})),
        top({LEN: "900k"}),
        top({LEN: "auto"}),
    ),
    Case("secret", H200, env(HF_TOKEN="hf_abc"), env(HF_TOKEN_PATH="/run/token")),
    Case(
        "site-target",
        whole(GLM, "h200", {"tp": 8}) | top({LEN: 8192}),
        {},
        {},
        "warning",
        "{target: docker, gres: x}",
        "target: docker",
    ),
    Case(
        "site-target",
        whole(GLM, "h200", {"tp": 8}) | top({LEN: 8192}),
        {},
        {},
        "error",
        "{target: slurm, mounts: 'pvc/a:/a'}",
        "target: slurm",
    ),
    Case(
        "time-limit",
        whole(GLM, "h200", {"tp": 8}) | top({LEN: 8192}),
        {"ready_timeout": "2h"},
        {"ready_timeout": "1h"},
        site="{target: slurm, time_limit: 2h}",
    ),
]


def as_raw_flags(topology):
    """The same topology, with every flag and pool size moved into `args`."""
    topology = deepcopy(topology)
    for section in (topology, *(topology.get(r, {}) for r in ("prefill", "decode", "aggregated"))):
        args = list(command_line(section.pop("engine", {})))
        for key in ("tp", "dp", "pp", "dcp"):
            args += [f"-{key}", str(section.pop(key))] if key in section else []
        section["args"] = args + ["-ep"] * section.pop("ep", False)
    return topology


@pytest.fixture(scope="module")
def dense_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    config = {"model_type": "llama", "num_hidden_layers": 4, "num_attention_heads": 8}
    (folder / "config.json").write_text(json.dumps(config | {"hidden_size": 512}))
    return str(folder)


@pytest.mark.parametrize("form", [dict, as_raw_flags], ids=["keys", "raw"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.rule)
def test_a_rule_trips_and_a_near_miss_is_clean(case, form, dense_model):
    def findings(change, site):
        topology = form(json.loads(json.dumps(merged(case.base, change))))
        return outcome(json.dumps(topology, indent=1).replace(DENSE, dense_model), site).findings

    tripped = findings(case.trips, case.site)
    assert (case.rule, case.severity) in {(f.rule, f.severity) for f in tripped}, tripped
    assert findings(case.near_miss, case.near_site or case.site) == []


def test_every_rule_has_a_case():
    untested = {rule.id for rule in RULES if rule.stage is not Stage.READING}
    assert untested - {case.rule for case in CASES} == set()


def test_a_misspelt_flag_gets_a_suggestion_on_stock_and_on_a_fork():
    for base in (H200, RTX):
        (finding,) = outcome(json.dumps(base | {"args": ["--kv-cache-type=fp8"]})).findings
        assert "did you mean `kv-cache-dtype`?" in finding.fix


@pytest.mark.parametrize("base", [H200, PUSH, H200 | {"build": "vllm-0.26.0"}])
def test_a_layout_that_stock_would_scramble_names_our_connector(base):
    (finding,) = outcome(json.dumps(merged(base, d({I: 1}, dcp=8)))).findings
    assert finding.rule == "scrambled-dcp" and "use `connector: kvferry`" in finding.fix


@pytest.mark.parametrize(("base", "default"), [(H200, "kvferry"), (AMD, "moriio")])
def test_our_connector_is_the_default_only_where_it_is_proven(base, default):
    assert outcome(json.dumps(base | {"connector": None})).setup.connector == default
