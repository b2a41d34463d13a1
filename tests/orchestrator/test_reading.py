import json
import time

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.files import document
from tests.support.topologies import HEAD, SPLIT, errors, flags_of, only_error, outcome, planned

CLEAN = HEAD + "engine:\n  max-model-len: 4096\nprefill:\n  tp: 2\ndecode:\n  tp: 2\n"


@pytest.mark.parametrize(
    ("text", "line", "cause", "fix"),
    [
        (HEAD + "prefill:\n  replicsa: 2\ndecode: {}", 4, "`prefill.replicsa`", "`replicas`"),
        ("modle: a/b\nhardware: h200\n" + SPLIT, 1, "unknown key `modle`", "`model`"),
        (HEAD + SPLIT + "router:\n  prot: 1", 6, "`router.prot`", "`port`"),
        (HEAD + "prefill:\n  tp: eight\ndecode: {}", 4, "`eight`", "whole number"),
        (HEAD + "prefill:\n  tp: true\ndecode: {}", 4, "`prefill.tp`", "whole number"),
        (HEAD + "prefill:\n  tp: 0\ndecode: {}", 4, "`0`", "greater than or equal to 1"),
        (HEAD + "prefill: 2\ndecode: {}", 3, "wrong type", "mapping"),
        (HEAD + SPLIT + "engine:\n  max-model-len: long", 6, "`long`", "whole number"),
        (HEAD + SPLIT + "engine:\n  enforce-eager: maybe", 6, "`maybe`", "true or false"),
        (HEAD + SPLIT + "engine:\n  enforce-eager:", 6, "no value", "true"),
        (HEAD + SPLIT + "engine:\n  max-modle-len: 1", 6, "max-modle-len", "`max-model-len`"),
        (HEAD + SPLIT + "engine:\n  speculative-config: '{a: 1}'", 6, "JSON", "mapping"),
        (HEAD + SPLIT + "connector: nxil", 5, "`nxil`", "`nixl`"),
        (HEAD + SPLIT + "hardware: h100", 5, "duplicate key `hardware`; line 2", "keep one"),
        (HEAD + SPLIT + "engine:\n  max-model-len: 1\n  max_model_len: 2", 7, "twice", "keep one"),
        (HEAD + SPLIT + "ready_timeout: 1\nready-timeout: 2", 6, "duplicate", "keep one"),
        (HEAD + "prefill:\n  tp: 2\n  args: [-tp, 4]\ndecode: {}", 5, "twice", "keep one"),
        (HEAD + "prefill:\n\ttp: 2\ndecode: {}", 4, "tab", "spaces"),
        (HEAD + "prefill:\n  tp: 2\n\tdp: 2\ndecode: {}", 5, "tab", "spaces"),
        (HEAD + "prefill: {tp: 2\ndecode: {}\n", 3, "not valid YAML", "brackets"),
        ("", 1, "empty", "kvferry init"),
        ("# nothing\n---\n", 1, "empty", "kvferry init"),
        ("- a\n- b", 1, "the file", "mapping"),
        ("hardware: h200\n" + SPLIT, 1, "`model` is missing", "model: "),
        ("hardware: h200\nmodel:\n" + SPLIT, 2, "`model` is empty", "text"),
        ("hardware: h200\nmodel: ./absent\n" + SPLIT, 2, "does not exist", "path"),
        ("hardware: h200\nmodel: small\n" + SPLIT, 2, "not a hub id", "owner/name"),
        ("model: a/b\nhardware: h2000\n" + SPLIT, 2, "`h2000`", "`h200`"),
        (HEAD + "prefill: {}", 3, "the pools are: prefill", "both"),
        (HEAD + SPLIT + "aggregated: {}", 5, "aggregated", "only"),
        (HEAD + SPLIT + "name: ../up", 5, "`name`", "letters"),
        (HEAD + SPLIT + "env:\n  A=B: c", 5, "`env`", "NAME: value"),
        (HEAD + SPLIT + "---\n" + HEAD, 6, "second document", "one"),
        (HEAD + SPLIT + "engine: *gone", 5, "*gone", "&gone"),
        (HEAD + SPLIT + "x-loop: &a [*a]", 5, "*a", "&a"),
        (HEAD + SPLIT + "name: !!python/object:os.system x", 5, "tag", "quote"),
        (HEAD + SPLIT + "args: [stray]", 5, "`stray`", "flags"),
        ((HEAD + SPLIT).encode() + b"# caf\xe9\n", 5, "not plain text", "UTF-8"),
    ],
)
def test_a_fault_gets_its_line_cause_and_fix(text, line, cause, fix):
    finding = only_error(text)
    assert (finding.at.file, finding.at.line) == ("t.yaml", line)
    assert cause in finding.cause
    assert fix in finding.fix


def test_every_fault_is_reported_at_once():
    text = HEAD + "prefill: {tp: x, dpp: 2}\ndecode: {replicas: 0}\n"
    assert [finding.at.line for finding in errors(text)] == [3, 3, 4]


def test_a_fault_in_the_site_names_the_site():
    finding = only_error(CLEAN, site="target: local\nhosts:\n  - {name: a, adress: b}")
    assert str(finding.at) == "site.yaml:3"
    assert "`address`" in finding.fix


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(": ", ":\t").replace("\n", " \t\n"),
        "---\n" + CLEAN + "...\n",
        CLEAN + "---\n",
        CLEAN.replace("max-model-len", "max_model_len"),
        CLEAN.replace("max-model-len", "--max-model-len"),
        CLEAN.replace("4096", '"4096"').replace("tp: 2", "tp: '2'"),
        CLEAN.replace("h200", "H200"),
        CLEAN.replace("prefill:", "prefill: &pool").replace("decode:\n  tp: 2", "decode: *pool"),
        "x-base: &base {tp: 2}\n" + CLEAN.replace("  tp: 2", "  <<: *base"),
        "x-e: &e {max_model_len: 1}\n" + CLEAN.replace("engine:\n", "engine:\n  <<: *e\n"),
        CLEAN.replace("engine:\n  max-model-len: 4096", "args: [--max-model-len, 4096]"),
        CLEAN.replace("engine:\n  max-model-len: 4096", "args: ['--max-model-len 4096']"),
        CLEAN.replace("engine:\n  max-model-len: 4096", "args: --max_model_len=4096"),
        CLEAN.replace("  tp: 2", "  engine: {tensor-parallel-size: 2}"),
        CLEAN + "env:\nrouter:\n",
        json.dumps(yaml.safe_load(CLEAN)),
    ],
)
def test_a_file_as_people_type_or_save_it_gives_the_same_plan(content):
    assert planned(content) == planned(CLEAN)


def test_values_reach_the_engine_as_they_were_typed():
    text = HEAD + (
        "env: {A: on, B: 010, C: 1.10, D: 12:30, E: 'a \"b\" $(c)\n\n  d', F: null, G: True}\n"
        "engine: {revision: 0123e4, seed: -1, chat-template: '{{ x }}'}\naggregated:\n"
    )
    process = planned(text)["aggregated-0"]
    expected = {"A": "on", "B": "010", "C": "1.10", "D": "12:30", "E": 'a "b" $(c)\nd', "G": "True"}
    assert process["env"].items() >= expected.items()
    assert "F" in process["unset"]
    typed = {"revision": "0123e4", "seed": "-1", "chat-template": "{{ x }}"}
    assert flags_of(process).items() >= typed.items()


def test_a_pool_overrides_the_top_and_mappings_merge():
    text = HEAD + (
        "engine: {seed: 1, enforce-eager: true, compilation-config: {mode: 0, a: {b: 1}}}\n"
        "prefill: {engine: {seed: 2, enforce-eager: null}}\n"
        "decode: {args: [-cc.a.c=true, --no-enforce-eager, --disable-prefix-caching]}\n"
    )
    prefill, decode = (flags_of(planned(text)[name]) for name in ("prefill-0", "decode-0"))
    assert prefill["seed"] == "2" and "enforce-eager" not in prefill
    assert json.loads(decode["compilation-config"]) == {"mode": 0, "a": {"b": 1, "c": True}}
    assert decode["no-enforce-eager"] and decode["no-enable-prefix-caching"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            "x-0: &a0 [x]\n"
            + "".join(f"x-{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)),
            "aliases",
        ),
        (f"x-0: &big {'x' * 500_000}\nargs: [{'*big,' * 5000}]", "aliases"),
        ("x-0: " + "[" * 200_000, "nest"),
        ("x-0: &a0 []\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "nested"),
        ("#" * (document.MAX_BYTES + 1), "limit"),
    ],
    ids=["alias bomb", "long text bomb", "deep", "deep by aliases", "large"],
)
def test_a_file_past_a_limit_is_refused_quickly(body, cause):
    began_s = time.process_time()
    assert cause in only_error((HEAD + SPLIT + body).encode()).cause
    assert time.process_time() - began_s < 2


_KEY_NAMES = """
    model hardware name build image connector ready_timeout engine env args prefill decode router
    port replicas tp dp ep dcp << max-model-len kv-transfer-config kv_connector_extra_config method
    speculative-config gpu-memory-utilization compilation-config block-size patches
"""
_KEYS = st.sampled_from(_KEY_NAMES.split())
_SCALARS = st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.text(max_size=5)
_VALUES = st.recursive(
    _SCALARS | st.sampled_from(["--port", "-tp", "-cc.a", "{", "~x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.dictionaries(_KEYS, _VALUES, max_size=2), st.sampled_from(["", "engine", "decode"]))
def test_any_data_gives_a_plan_or_findings(data, section):
    base = yaml.safe_load(CLEAN) | {"model": "zai-org/GLM-5.2-FP8"}
    result = outcome(yaml.safe_dump(base | ({section: data} if section else data)).encode())
    assert (result.plan is None) == any(f.severity == "error" for f in result.findings)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, len(CLEAN)), st.integers(0, 3), st.binary(max_size=3))
def test_any_damage_gives_a_plan_or_findings(start, length, junk):
    result = outcome(CLEAN.encode()[:start] + junk + CLEAN.encode()[start + length :])
    assert result.plan or result.findings
