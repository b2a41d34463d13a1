import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.vllm import DEMO_MODEL, Spec, hand_off, running

TIMETABLE = " ".join(f"Ferry {i} leaves at {i + 5} from pier {i % 3}." for i in range(1, 50))


def test_the_plugin_is_inert_unless_asked_for():
    code = (
        "import os, sys, kvferry_engines.cpu as cpu; before = dict(os.environ);"
        "assert cpu.register() is None and dict(os.environ) == before;"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"KVFERRY_CPU": ""})


@pytest.fixture(scope="module")
def engines():
    with running(Spec(role="prefill"), Spec(role="decode")) as pair:
        yield pair


@pytest.fixture(scope="module")
def reference():
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)  # Two spinning threads are ten times slower on a busy machine.
    with torch.no_grad():
        yield AutoModelForCausalLM.from_pretrained(DEMO_MODEL, dtype="float32")


def choice(engines, prompt="The capital of France is", max_tokens=8, **fields):
    return engines[1].complete(prompt, max_tokens, **fields)["choices"][0]


def greedy(reference, prompt_ids, count):
    import torch

    output = reference.generate(torch.tensor([prompt_ids]), max_new_tokens=count, do_sample=False)
    return output[0, len(prompt_ids) :].tolist()


@pytest.mark.vllm
@pytest.mark.exhaustive
def test_a_handoff_of_several_chunks_equals_transformers(engines, reference):
    before = engines[1].transferred_tokens()
    answer = hand_off(*engines, TIMETABLE, 12)["choices"][0]
    prompt = answer["prompt_token_ids"]
    assert len(prompt) > 512
    assert answer["token_ids"] == greedy(reference, prompt, 12)
    assert engines[1].transferred_tokens() - before == len(prompt)


@pytest.mark.vllm
@pytest.mark.exhaustive
def test_a_batch_of_mixed_lengths_equals_transformers(engines, reference):
    prompts = [TIMETABLE[start : start + size] for start, size in [(9, 4), (40, 90), (99, 33)]]
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda prompt: choice(engines, prompt), prompts))
    for answer in answers:
        assert answer["token_ids"] == greedy(reference, answer["prompt_token_ids"], 8)


@pytest.mark.vllm
@pytest.mark.exhaustive
def test_logprobs_equal_transformers(engines, reference):
    import torch

    prompt = [504, 3575, 282, 4649, 314]
    answer = choice(engines, prompt, max_tokens=3, logprobs=1, prompt_logprobs=0)
    ids = torch.tensor(prompt + answer["token_ids"])
    expected = reference(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    found = [
        entry["logprob"] for place in answer["prompt_logprobs"][1:] for entry in place.values()
    ]
    found += answer["logprobs"]["token_logprobs"]
    assert found == pytest.approx(expected.flatten().tolist(), abs=1e-3)


@pytest.mark.vllm
@pytest.mark.exhaustive
def test_sampling_follows_the_seed(engines):
    texts = [choice(engines, temperature=1.5, top_p=0.95, seed=seed)["text"] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert choice(engines, temperature=1.5, top_k=1)["text"] == choice(engines)["text"]


@pytest.mark.vllm
@pytest.mark.exhaustive
def test_stops_bias_and_min_tokens_apply(engines):
    plain = choice(engines)
    first = plain["token_ids"][0]
    stopped = choice(engines, stop=[plain["text"][7:10]])
    assert stopped["finish_reason"] == "stop" and len(stopped["text"]) <= 7
    assert choice(engines, stop_token_ids=[first])["token_ids"] == [first]
    assert choice(engines, stop_token_ids=[first], min_tokens=2)["token_ids"][0] != first
    assert choice(engines, logit_bias={"777": 100})["token_ids"] == [777] * 8
    assert set(choice(engines, allowed_token_ids=[500, 600])["token_ids"]) <= {500, 600}


@pytest.mark.vllm
@pytest.mark.exhaustive
def test_structured_output_follows_its_schema(engines):
    answer = choice(engines, structured_outputs={"json": {"enum": ["north", "south"]}})
    assert json.loads(answer["text"]) in ("north", "south")
