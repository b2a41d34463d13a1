"""`kvferry demo`."""

import json
import shutil
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvferry.cli import common
from kvferry.files import shipped
from kvferry_deploy.status import DeployError

if TYPE_CHECKING:
    import httpx

QUESTION = "What is a ferry? Answer in one sentence."


def demo(
    question: Annotated[str, typer.Argument(help="What to ask the model.")] = QUESTION,
    model: Annotated[
        str | None, typer.Option(help="A folder or a hub id, in place of the demo's model.")
    ] = None,
) -> None:
    """Start one prefill and one decode engine on the CPU, ask a question, and stop."""
    from kvferry import checks
    from kvferry.cli.launching import launched, require_engine
    from kvferry.files import document
    from kvferry.files.site import Site
    from kvferry.planning.report import describe
    from kvferry.urls import free_port
    from kvferry_deploy.deployment import of_plan

    began = time.monotonic()
    source = document.read(shipped.topologies()["demo"])
    if model is not None:
        source.root.value["model"].value = (
            str(Path(model).resolve()) if Path(model).exists() else model
        )
    setup, plan = common.require_plan(checks.check(source, Site(), port=free_port()))
    decode = next(p for p in describe(plan)["processes"] if p["role"] == "decode")
    require_engine(setup)
    state = Path(tempfile.mkdtemp(prefix="kvferry-demo-"))
    typer.echo(f"Starting {setup.model.name} on two vLLM engines, on the CPU.", err=True)
    with launched(of_plan(plan, state), setup) as status:
        assert status.url is not None
        key = Path(status.api_key_file).read_text() if status.api_key_file else None
        _converse(
            status.url, key, f"http://127.0.0.1:{decode['ports'][0]}", setup.model.name, question
        )
    shutil.rmtree(state)  # After a failure the logs stay, and the error names them.
    typer.echo(f"Stopped, after {time.monotonic() - began:.0f} s. Next: kvferry init")


def _converse(url: str, key: str | None, decode_url: str, model: str, question: str) -> None:
    import httpx

    body = {
        "model": model,
        "messages": [{"role": "user", "content": question}],
        "temperature": 0,
        "max_tokens": 64,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with httpx.Client(timeout=120, trust_env=False) as http:
        before = _transferred_tokens(http, decode_url)
        typer.echo(f"\nQuestion: {question}\nAnswer:   ", nl=False)
        with http.stream("POST", f"{url}/v1/chat/completions", json=body, headers=headers) as reply:
            prompt_tokens = _print_answer(reply)
        moved = _transferred_tokens(http, decode_url) - before
    prefill, decode = (reply.headers.get(f"x-kvferry-{role}") for role in ("prefill", "decode"))
    if not moved:
        raise DeployError(f"{decode} answered, but its metrics show no KV transfer.")
    typer.echo(
        f"\nHandoff:  {prefill} computed the prompt. By its own metrics, {decode} received the KV "
        f"cache of {moved} of the {prompt_tokens} tokens through NIXL, and wrote the answer.\n"
    )


def _print_answer(reply: httpx.Response) -> int:
    """Prints the text as it streams in, and returns the prompt's length in tokens."""
    if reply.is_error:
        raise DeployError(f"the request failed with {reply.status_code}: {reply.read().decode()}")
    for line in reply.iter_lines():
        event = json.loads(line.removeprefix("data:")) if line.startswith("data: {") else {}
        if "error" in event:
            raise DeployError(f"the answer broke off: {event['error']}")
        for choice in event.get("choices", []):
            typer.echo(choice["delta"].get("content") or "", nl=False)
        if usage := event.get("usage"):
            return int(usage["prompt_tokens"])
    raise DeployError("the answer ended without its usage.")


def _transferred_tokens(http: httpx.Client, engine_url: str) -> int:
    from prometheus_client.parser import text_string_to_metric_families

    return sum(
        int(sample.value)
        for family in text_string_to_metric_families(http.get(f"{engine_url}/metrics").text)
        for sample in family.samples
        if sample.name == "vllm:prompt_tokens_by_source_total"
        and sample.labels["source"] == "external_kv_transfer"
    )
