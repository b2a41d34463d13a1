"""`kvferry up` on one GPU, with the slim GLM-5.2. Run with `-s` to see the times."""

import json
import random
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.cli import kvferry, processes_using

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="no GPU")]

ROOT = Path(__file__).parents[2]
SITE = ROOT / "configs/sites/one-gpu.yaml"
NUM_TOKENS = 32_768
VARIANTS = {
    "default": {},
    "nixl": {"connector": "nixl"},
    "stock": {"connector": "nixl", "decode": {"env": {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": None}}},
}


@pytest.fixture(scope="module")
def deployments(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    env = {"KVFERRY_STATE_DIR": str(folder / "state"), "KVFERRY_SITE": str(SITE)}
    base = yaml.safe_load((ROOT / "benchmarks/slim-glm.yaml").read_text())
    base["model"] = str(ROOT / "benchmarks/models/slim-glm")

    def up(port, name):
        file = folder / f"{name}.yaml"
        file.write_text(yaml.safe_dump(base | VARIANTS[name] | {"router": {"port": port}}))
        result = kvferry("up", file, "--detach", env=env, timeout=500)
        print(result.stderr)
        assert result.returncode == 0
        processes = json.loads(kvferry("plan", file, "--json", env=env).stdout)["processes"]
        urls = {p["role"]: f"http://127.0.0.1:{p['ports'][0]}" for p in processes}
        return urls | {"log": kvferry("logs", file, "decode", "-n", 5000, env=env).stdout}

    try:
        with ThreadPoolExecutor() as pool:
            yield dict(zip(VARIANTS, pool.map(up, range(8610, 8620), VARIANTS), strict=True))
    finally:
        for name in VARIANTS:
            kvferry("down", name, env=env)
    assert not processes_using(folder / "state")


def transfer_totals(engine_url):
    page = httpx.get(f"{engine_url}/metrics").text
    names = (
        "nixl_xfer_time_seconds_sum|kvferry_load_seconds_sum",
        "nixl_bytes_transferred_sum|kvferry_bytes_total",
    )
    return [sum(map(float, re.findall(rf"^vllm:(?:{n})\S* (\S+)", page, re.M))) for n in names]


def hand_off(urls, seed):
    """The transfer's seconds and bytes, by the decode engine's own metrics."""
    prompt = random.Random(seed).choices(range(10, 2000), k=NUM_TOKENS)
    before = transfer_totals(urls["decode"])
    body = {"model": "slim-glm", "prompt": prompt, "max_tokens": 4, "ignore_eos": True}
    reply = httpx.post(f"{urls['router']}/v1/completions", json=body, timeout=200)
    assert reply.json()["usage"]["completion_tokens"] == 4
    for _ in range(50):
        if (after := transfer_totals(urls["decode"])) != before:
            break
        time.sleep(0.1)
    return [a - b for a, b in zip(after, before, strict=True)]


def test_a_long_handoff_takes_the_fast_path_with_nothing_set(deployments):
    best_s = {}
    for name, urls in deployments.items():
        runs = [hand_off(urls, seed) for seed in range(2 if name == "stock" else 3)]
        print(name, [f"{size / 1e6:.0f} MB in {1e3 * seconds:.0f} ms" for seconds, size in runs])
        assert all(size > 1.7e9 for _, size in runs)
        best_s[name] = min(seconds for seconds, _ in runs)
    assert max(best_s["default"], best_s["nixl"]) < best_s["stock"] / 10


def test_the_cache_holds_as_many_tokens_as_vllm_reports(deployments):
    reported = re.search(r"KV cache size: ([\d,]+) tokens", deployments["default"]["log"])[1]
    report = kvferry("check", ROOT / "benchmarks/slim-glm.yaml", "--site", SITE, "--json")
    computed = json.loads(report.stdout)["memory"]["decode"]["pool_tokens"]
    print(f"vLLM reports {reported} tokens; computed {computed:,}")
    assert computed == pytest.approx(int(reported.replace(",", "")), rel=0.01)
