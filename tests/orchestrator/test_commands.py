import json
import subprocess
import sys

import jsonschema
import pytest
import yaml

from kvferry.files import shipped
from kvferry.files.json_schema import json_schema
from tests.support.cli import kvferry
from tests.support.topologies import HEAD, SPLIT


def test_init_lists_copies_and_never_overwrites(tmp_path):
    listed = json.loads(kvferry("init", "--json").stdout)
    demo = {"name": "demo", "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "hardware": "cpu"}
    assert demo in listed
    assert kvferry("init", "demo", cwd=tmp_path).returncode == 0
    assert kvferry("check", "demo.yaml", cwd=tmp_path).returncode == 0
    (tmp_path / "demo.yaml").write_text("mine")
    assert kvferry("init", "demo", cwd=tmp_path).returncode == 2
    assert (tmp_path / "demo.yaml").read_text() == "mine"


def test_a_finding_exits_with_1_and_shows_no_traceback(tmp_path):
    file = tmp_path / "t.yaml"
    file.write_text(HEAD + SPLIT + "engin: {}\n")
    for command in ("check", "plan", "up"):
        result = kvferry(command, file)
        assert result.returncode == 1
        assert result.stdout + result.stderr == (
            f"{file}:5: error [schema]: unknown key `engin`.\n  fix: did you mean `engine`?\n"
        )
    (finding,) = json.loads(kvferry("check", file, "--json").stdout)["findings"]
    assert (finding["file"], finding["line"], finding["rule"]) == (str(file), 5, "schema")


@pytest.mark.parametrize("args", [["absent.yaml"], ["demo", "--site", "absent.yaml"]])
def test_a_missing_file_is_a_wrong_call(args):
    result = kvferry("check", *args)
    assert result.returncode == 2
    assert "absent.yaml" in result.stderr


def test_check_loads_nothing_heavy():
    script = (
        "import sys; from kvferry.cli import common; assert common.run_checks('demo', None).plan;"
        "print({'torch', 'vllm', 'numpy', 'fastapi', 'httpx', 'grpc'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_the_json_schema_accepts_the_shipped_files_and_refuses_a_misspelt_key():
    topology, site = (jsonschema.Draft202012Validator(json_schema(k)) for k in ("topology", "site"))
    for path in shipped.topologies().values():
        topology.validate(yaml.safe_load(path.read_text()))
    for path in shipped.FOLDER.glob("sites/*.yaml"):
        site.validate(yaml.safe_load(path.read_text()))
    assert not topology.is_valid(yaml.safe_load(HEAD + "prefill: {tpp: 1}"))
