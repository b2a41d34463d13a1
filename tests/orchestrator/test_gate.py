import asyncio
import importlib.util
import itertools
import json
import random
import re
import threading

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from kvferry.cli import app
from kvferry.gate.examiner import rounds
from kvferry_router import needles
from tests.support.answerer import CHARS_PER_TOKEN, answering, codes_in
from tests.support.cli import free_port, kvferry, processes_using
from tests.support.gateway import TOKEN, Rig


def gate(url, *options, env=None):
    done = CliRunner().invoke(app, ["gate", url, "--json", *map(str, options)], env=env)
    assert done.exception is None or isinstance(done.exception, SystemExit), done.exception
    return done.exit_code, json.loads(done.stdout or "{}") | {"stderr": done.stderr}


def verdicts(result):
    return {series["length"]: series["verdict"] for series in result["lengths"]}


def right(prompt, _):
    return {"content": codes_in(prompt)}


def test_a_correct_engine_passes_at_lengths_measured_in_its_own_tokens():
    with answering(right, unready_polls=2) as (url, bodies):
        code, result = gate(f"{url}/v1/")
    assert (code, result["verdict"]) == (0, "pass")
    assert list(verdicts(result)) == [2000, 8000, 20_000, 35_000]
    for series in result["lengths"]:
        assert (series["mean"], series["min"], series["max"]) == (1, 1, 1)
        assert len({tuple(trial["found_depths"]) for trial in series["trials"]}) == 3
        for trial in series["trials"]:
            assert trial["prompt_tokens"] == pytest.approx(series["length"], rel=0.02)
    assert all(body["chat_template_kwargs"]["enable_thinking"] is False for body in bodies)
    assert len({body["messages"][0]["content"][:20] for body in bodies}) == len(bodies)


def test_an_engine_that_collapses_past_8k_fails_there_and_only_there():
    def collapses(prompt, body):
        is_long = len(prompt) > 8192 * CHARS_PER_TOKEN
        return {"content": "!!! 111111"} if is_long else right(prompt, body)

    with answering(collapses) as (url, _):
        code, result = gate(url)
    assert (code, result["verdict"]) == (1, "wrong")
    assert list(verdicts(result).values()) == ["pass", "pass", "wrong", "wrong"]


def test_the_depth_of_each_miss_is_reported():
    with answering(lambda prompt, _: {"content": codes_in(prompt[len(prompt) // 2 :])}) as (url, _):
        code, result = gate(url, "--lengths=20k")
    for trial in result["lengths"][0]["trials"]:
        assert max(trial["missed_depths"]) < 0.52 and min(trial["found_depths"]) > 0.48
    assert code == 1


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_an_answer_in_a_reasoning_field_counts(field):
    with answering(lambda prompt, _: {"content": None, field: codes_in(prompt)}) as (url, _):
        assert gate(url, "--lengths=2k")[0] == 0


def test_a_first_request_per_length_that_outlasts_the_timeout_is_forgiven():
    seen, over = set(), threading.Event()

    def compiles(prompt, body):
        if (shape := round(len(prompt) / CHARS_PER_TOKEN / 2000)) not in seen:
            seen.add(shape)
            over.wait()
        return right(prompt, body)

    with answering(compiles) as (url, _):
        seen.add(0)
        code, result = gate(url, "--lengths=2k,8k", "--timeout=2s")
        over.set()
    assert seen == {0, 1, 4}
    assert code == 0
    assert [trial["score"] for s in result["lengths"] for trial in s["trials"]] == [1] * 6


def test_an_engine_that_always_times_out_has_no_result_and_no_score():
    over = threading.Event()
    with answering(lambda *_: over.wait() and 500) as (url, bodies):
        code, result = gate(url, "--timeout=200ms")
        over.set()
    assert (code, result["verdict"]) == (1, "no result")
    assert {series["mean"] for series in result["lengths"]} == {None}
    assert "timed out" in result["lengths"][0]["trials"][0]["detail"]
    assert len(bodies) <= 5


def test_an_error_stays_out_of_the_mean():
    turns = itertools.cycle([True, True, False])
    with answering(lambda *asked: right(*asked) if next(turns) else 500) as (url, _):
        code, result = gate(url, "--lengths=2k")
    assert [trial["score"] for trial in result["lengths"][0]["trials"]] == [None, 1, 1]
    assert (code, result["lengths"][0]["mean"]) == (0, 1)


def test_a_server_that_refuses_template_switches_is_asked_without():
    def strict(prompt, body):
        return 400 if "chat_template_kwargs" in body else right(prompt, body)

    with answering(strict) as (url, _):
        assert gate(url, "--lengths=2k")[0] == 0


def test_default_lengths_fit_the_context_and_given_ones_must():
    with answering(right, max_model_len=10_000) as (url, bodies):
        assert gate(url)[0] == 0
        sizes = [
            len(b["messages"][0]["content"]) / CHARS_PER_TOKEN + b["max_tokens"] for b in bodies
        ]
        assert 9000 < max(sizes) <= 10_000
        code, result = gate(url, "--lengths=9k")
    assert code == 1 and "context of 10000" in result["stderr"]


@pytest.mark.parametrize(
    ("url", "option", "named"),
    [
        ("127.0.0.1:1", "--lengths=long", "--lengths"),
        ("127.0.0.1:1", "--kind=neddle", "--kind"),
        ("127.0.0.1:1", "--min-score=80", "--min-score"),
        ("ftp://127.0.0.1", "--seeds=1", "URL"),
        ("http://127.0.0.1:port", "--seeds=1", "URL"),
    ],
)
def test_a_wrong_call_names_its_cause(url, option, named):
    code, result = gate(url, option)
    assert code == 2 and named in result["stderr"]


def test_a_server_that_never_comes_up_is_no_result():
    code, result = gate(f"127.0.0.1:{free_port()}", "--ready-timeout=100ms")
    assert (code, result["verdict"]) == (1, "no result") and "not ready" in result["stderr"]


@pytest.mark.parametrize(
    ("text", "code", "said"),
    [(" 0% 0% 0%", 0, ""), (" 0% 1% 1%", 1, "wrong"), ("Hello", 1, "witness")],
)
def test_the_cache_gate_passes_only_a_witness_with_no_wrong_row(text, code, said):
    with answering(lambda *_: text) as (url, _):
        exit_code, result = gate(url, "--kind=cache")
    assert exit_code == code and said in result["verdict"] + result["stderr"]


@pytest.mark.parametrize("fault", ["none", "link", "model"])
async def test_one_bad_pair_in_four_is_named_and_told_from_a_weak_model(fault):
    async with Rig() as rig:
        engines = [await rig.engine(role) for role in ("prefill", "prefill", "decode", "decode")]
        await rig.start()
        engines[3].faults.scrambled_links = [engines[0].side_port] * (fault == "link")
        for engine in engines:
            engine.faults.forgets = float(fault == "model")
        env = {"KVFERRY_CONTROL_TOKEN": TOKEN}
        done = await asyncio.to_thread(kvferry, "gate", rig.url, "--lengths=2k", "--json", env=env)
    result = json.loads(done.stdout)
    pairs = {(s["prefill"], s["decode"]): s["verdict"] for s in result["pairs"]}
    expected = dict.fromkeys(itertools.product(["p0:0", "p1:0"], ["d0:0", "d1:0"]), "pass")
    if fault == "link":
        expected["p0:0", "d1:0"] = "transfer"
    assert pairs == (dict.fromkeys(expected, "engine") if fault == "model" else expected)
    verdict = {"none": "pass", "link": "transfer", "model": "engine"}[fault]
    assert (done.returncode, result["verdict"]) == (int(fault != "none"), verdict)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 9), st.integers(1, 9))
def test_rounds_cover_each_pair_once_and_use_no_rank_twice_at_a_time(num_prefills, num_decodes):
    ranks = [
        {"engine": role, "rank": rank, "role": role, "connector": "nixl", "state": "ready"}
        for role, count in (("prefill", num_prefills), ("decode", num_decodes))
        for rank in range(count)
    ]
    routes = list(itertools.chain(*rounds(ranks)))
    assert len(set(routes)) == len(routes) == num_prefills * num_decodes
    for together in rounds(ranks):
        assert (
            len({r.prefill for r in together}) == len({r.decode for r in together}) == len(together)
        )


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(5000, 50_000), st.integers(1, needles.MAX_NEEDLES), st.integers())
def test_a_haystack_has_its_length_and_each_needle_once_near_its_depth(size, count, seed):
    rng = random.Random(seed)
    hidden = needles.hide(needles.spread(count, rng), rng)
    text = needles.haystack(size, hidden, rng)
    assert size - 80 < len(text) <= size
    for needle in hidden:
        assert text.count(f"{needle.cue} {needle.code}.") == 1
        assert text.index(needle.cue) / size == pytest.approx(needle.depth, abs=0.05)
        assert needle.is_in(f"it is {needle.code:,}.") and not needle.is_in(f"{needle.code}7")


@pytest.mark.parametrize("passes", [True, False])
def test_up_opens_only_after_its_gate(tmp_path, passes):
    port, env = free_port(), {"KVFERRY_STATE_DIR": str(tmp_path / "state")}
    file = tmp_path / "gated.yaml"
    # An answer of one token cannot hold ten codes.
    gate_keys = {"lengths": "1k", "seeds": 1, "max_tokens": 100 if passes else 1}
    topology = {"model": "GLM-5.2-FP8", "hardware": "sim", "prefill": {}, "decode": {}}
    topology |= {"env": {"KVFERRY_SIM_SPEED": 100}, "gate": gate_keys}
    file.write_text(json.dumps(topology))
    try:
        done = kvferry("up", file, "--detach", "--port", port, env=env)
        assert done.returncode == int(not passes), done.stderr
        if passes:
            url = f"http://127.0.0.1:{port}"
            assert httpx.post(f"{url}/v1/completions", json={"prompt": "hi"}).is_success
            # The deployment's own token is found, so its pairs are covered with nothing set.
            again = kvferry("gate", url, "--lengths=1k", "--json", env=env)
            assert [series["verdict"] for series in json.loads(again.stdout)["pairs"]] == ["pass"]
        else:
            assert "kept the router shut" in done.stderr
            assert not processes_using(tmp_path / "state")
    finally:
        kvferry("down", file, env=env)


@pytest.mark.exhaustive
@pytest.mark.skipif(not importlib.util.find_spec("lm_eval"), reason="needs the gsm8k extra")
@pytest.mark.parametrize("offset", [0, 1])
def test_gsm8k_is_scored_by_lm_eval(tmp_path, offset):
    for split, first in (("train", 10), ("test", 30)):
        rows = (
            {"question": f"What is {n} + 7?", "answer": f"#### {n + 7}"}
            for n in range(first, first + 8)
        )
        (tmp_path / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def adds(prompt, _):
        return f" #### {int(re.findall(r'What is (..)', prompt)[-1]) + 7 + offset}"

    with answering(adds) as (url, _):
        env = {"HF_HOME": str(tmp_path / "cache")}
        done = kvferry("gate", url, "--kind=gsm8k", "--dataset", tmp_path, "--json", env=env)
    assert done.returncode == offset, done.stderr
    assert json.loads(done.stdout)["lengths"][0]["mean"] == 1 - offset
