"""Gives each command of a plan to vLLM's own parser, and builds its engine configuration.

It runs as a program, `python -m tests.support.vllm_configs NAME...`, because vLLM settles on one
platform for each process. It prints what went wrong, by process, as JSON.
"""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

from kvferry.cli.common import run_checks
from kvferry_deploy.refs import Fact, resolve
from tests.support.vllm_flags import serve_parser

FACTS = dict.fromkeys(Fact, "127.0.0.1") | {Fact.NODE_ADDRESSES: ",".join(["127.0.0.1"] * 8)}
# What V4.1's config.json has beyond the geometry that the catalog keeps.
V41_CONFIG = {
    "dspark_block_size": 5,
    "dspark_target_layer_ids": [37, 38, 39],
    "dspark_num_experts_per_tok": 3,
    "engram_layer_ids": [1, 14],
}


def pretend_to_have(hardware):
    """Answers, for vLLM's CUDA platform, the questions that it would ask the driver."""
    import torch
    import vllm.platforms

    for kind in ("block_fp8", "fp8", "fp4"):
        setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{kind}", lambda _: True)
    for library in (
        "_C_stable_libtorch",
        "vllm_flash_attn._vllm_fa2_C",
        "vllm_flash_attn._vllm_fa3_C",
    ):
        sys.modules.setdefault(f"vllm.{library}", mock.Mock())  # They link to the driver.
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    capability = DeviceCapability(*divmod(int(hardware.arch.removeprefix("sm")), 10))
    answers = {
        "get_device_capability": capability,
        "get_device_name": hardware.name,
        "get_device_total_memory": int(hardware.memory_gib * 2**30),
        "device_count": hardware.devices,
        "num_compute_units": 132,
        "is_cumem_allocator_available": True,
    }
    for question, answer in answers.items():
        setattr(NonNvmlCudaPlatform, question, classmethod(lambda *_, answer=answer, **__: answer))
    vllm.platforms._current_platform = NonNvmlCudaPlatform()


def write_model(model, folder):
    """The model's geometry, and a tokenizer with just the tokens that its parsers look up."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    rest = {"dtype": "bfloat16"} | (V41_CONFIG if model.family == "deepseek-v41" else {})
    Path(folder, "config.json").write_text(json.dumps(model.config | rest))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"?": 0}, "?")))
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save_pretrained(folder)


def try_command(parser, words, folder, builds_config):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import validate_parsed_serve_args
    from vllm.usage.usage_lib import UsageContext

    args = parser.parse_args([str(folder), *words])
    validate_parsed_serve_args(args)
    if args.data_parallel_multi_port_external_lb:
        from vllm.entrypoints.launchers.dp_supervisor import _build_vllm_dp_server_args

        args = _build_vllm_dp_server_args(args, 0)
    if builds_config:
        args.model = str(folder)
        engine_args = AsyncEngineArgs.from_cli_args(args)
        engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER, headless=args.headless)


def main(names):
    results, parser = {}, None
    for name in names:
        outcome = run_checks(name, None)
        setup = outcome.setup
        is_cuda = setup.platform.name == "cuda"
        if is_cuda:
            pretend_to_have(setup.hardware)
        parser = parser or serve_parser()
        with tempfile.TemporaryDirectory() as folder:
            write_model(setup.model, folder)
            for process in outcome.plan.processes[1:]:
                facts = FACTS | process.settled_facts
                words = [resolve(word, facts) for word in process.argv]
                env = {k: resolve(v, facts) for k, v in process.env.items() if v is not None}
                try:
                    with mock.patch.dict(os.environ, env):
                        try_command(parser, words[words.index("serve") + 2 :], folder, is_cuda)
                    results[f"{name} {process.name}"] = "built" if is_cuda else "parsed"
                except (Exception, SystemExit) as error:
                    results[f"{name} {process.name}"] = f"{type(error).__name__}: {error}"
    return results


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        outcomes = main(sys.argv[1:])
    print(json.dumps(outcomes, indent=1))
