"""The plans and the flag table, against the installed vLLM."""

import json
import os
import subprocess
import sys

import pytest

from kvferry import catalog
from kvferry.cli.common import run_checks
from kvferry.files import shipped
from kvferry.flags import table

pytestmark = pytest.mark.vllm


def run_module(request, module, *args, **env):
    result = subprocess.run(
        [sys.executable, "-m", f"tests.support.{module}", *args],
        cwd=request.config.rootpath,
        env=os.environ | {"HF_HUB_OFFLINE": "1"} | env,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_flag_table_is_what_vllms_parser_has(request):
    stored = json.loads((catalog.DATA / "flags" / f"{table.VLLM}.json").read_text())
    assert run_module(request, "vllm_flags", KVFERRY_CPU="1") == stored


@pytest.mark.exhaustive
def test_vllm_parses_every_stock_command_and_builds_the_configuration_for_nvidia(request):
    setups = {name: run_checks(name, None).setup for name in shipped.topologies()}
    stock = {n: s for n, s in setups.items() if s.build.stock and s.is_accelerated}
    names = sorted(stock, key=lambda name: stock[name].platform.name)  # CUDA first.
    results = run_module(request, "vllm_configs", *names)
    assert {key.split()[0] for key in results} == stock.keys()
    for key, result in results.items():
        is_cuda = stock[key.split()[0]].platform.name == "cuda"
        assert result == ("built" if is_cuda else "parsed"), key
