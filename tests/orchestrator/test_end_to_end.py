"""The main job: `kvferry up` on real vLLM and real NIXL, asked by the official client."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.cli import free_port, kvferry, processes_using

pytestmark = pytest.mark.vllm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_TOKENS = 16
TIMETABLE = " ".join(f"Ferry {n} leaves at {n + 5} from pier {n % 3}." for n in range(1, 45))
QUESTIONS = ["What is a ferry?", f"{TIMETABLE} When does ferry 7 leave?"]  # One and two chunks.


@pytest.fixture(scope="module")
def deployments(tmp_path_factory):
    """Each deployment's router and engines, as URLs by name."""
    folder = tmp_path_factory.mktemp("deployments")
    env = {"KVFERRY_STATE_DIR": str(folder / "state")}
    files, ports = {}, []
    for name, pools in (("split", "prefill:\ndecode:"), ("whole", "aggregated:")):
        while (port := free_port()) % 100 in ports:  # Those two digits choose the engines' ports.
            pass
        ports.append(port % 100)
        files[name] = folder / f"{name}.yaml"
        router = json.dumps({"port": port, "local_prefill": "never", "canary_interval": 0})
        files[name].write_text(f"model: {MODEL}\nhardware: cpu\nrouter: {router}\n{pools}")

    def up(file):
        result = kvferry("up", file, "--detach", env=env, timeout=550)
        assert result.returncode == 0, result.stderr
        processes = json.loads(kvferry("plan", file, "--json").stdout)["processes"]
        return {p["name"]: f"http://127.0.0.1:{p['ports'][0]}" for p in processes}

    try:
        with ThreadPoolExecutor() as pool:
            urls = dict(zip(files, pool.map(up, files.values()), strict=True))
        yield urls
    finally:
        for file in files.values():
            kvferry("down", file, env=env)
    assert not processes_using(folder / "state")


@pytest.fixture(scope="module")
def reference():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def answer(messages):
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompt = tokenizer(text, return_tensors="pt")
        output = model.generate(**prompt, max_new_tokens=NUM_TOKENS, do_sample=False)
        return text, tokenizer.decode(output[0, prompt.input_ids.shape[1] :], True)

    return answer


def prompt_tokens(engine_url, source):
    families = text_string_to_metric_families(httpx.get(f"{engine_url}/metrics").text)
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == "vllm:prompt_tokens_by_source_total" and sample.labels["source"] == source
    )


@pytest.mark.parametrize("question", QUESTIONS, ids=["short", "long"])
def test_greedy_output_through_a_handoff_equals_one_engine_and_transformers(
    deployments, reference, question
):
    messages = [{"role": "user", "content": question}]
    prompt, expected = reference(messages)
    assert len(expected) > 10
    decode = deployments["split"]["decode-0"]
    for name, urls in deployments.items():
        client = openai.OpenAI(base_url=f"{urls['router']}/v1", api_key="unused", max_retries=0)
        assert [model.id for model in client.models.list()] == [MODEL]
        for stream in (False, True):
            options = {"model": MODEL, "temperature": 0, "max_tokens": NUM_TOKENS, "stream": stream}
            before = prompt_tokens(decode, "external_kv_transfer")
            # A fresh salt keeps the decode engine from finding the prompt in its own cache.
            salts = [{"cache_salt": f"{api}-{stream}-{len(question)}"} for api in "ab"]
            chat = client.chat.completions.create(messages=messages, extra_body=salts[0], **options)
            text = client.completions.create(prompt=prompt, extra_body=salts[1], **options)
            if stream:
                assert "".join(c.choices[0].delta.content or "" for c in chat) == expected
                assert "".join(c.choices[0].text for c in text) == expected
            else:
                assert chat.choices[0].message.content == text.choices[0].text == expected
                num_prompt_tokens = chat.usage.prompt_tokens
            moved = prompt_tokens(decode, "external_kv_transfer") - before
            assert moved == (2 * num_prompt_tokens if name == "split" else 0)


@pytest.mark.exhaustive
def test_the_demo_shows_an_answer_and_the_handoff(tmp_path):
    result = kvferry("demo", env={"KVFERRY_STATE_DIR": str(tmp_path)})
    assert result.returncode == 0, result.stderr
    assert "ferry" in result.stdout.partition("Answer:")[2]
    assert "decode-0 received the KV cache" in result.stdout
    assert not processes_using(tmp_path)
