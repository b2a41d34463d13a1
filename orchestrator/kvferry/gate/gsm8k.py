"""Runs lm-eval's GSM8K task against the server."""

import asyncio
import importlib.util
import json
import os
import sys
import tempfile
from pathlib import Path

from kvferry.gate.options import GateOptions
from kvferry.gate.result import Result, Series, Trial
from kvferry.gate.server import GateError, Server

_CONCURRENCY = 32
_METRIC = "exact_match,flexible-extract"


async def run(server: Server, api_key: str | None, options: GateOptions) -> Result:
    if (spec := importlib.util.find_spec("lm_eval")) is None or spec.origin is None:
        raise GateError("--kind gsm8k needs lm-eval: pip install 'lm-eval[api]'")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        task = {"include": str(Path(spec.origin).parent / "tasks/gsm8k/gsm8k.yaml"), "task": "gate"}
        (folder / "gate.yaml").write_text(json.dumps(task | _data(options.dataset)))
        model = {
            "model": server.model,
            "base_url": f"{server.url}/v1/completions",
            "tokenizer_backend": None,
            "tokenized_requests": False,
            "num_concurrent": _CONCURRENCY,
            "timeout": options.timeout,
            "max_gen_toks": options.max_tokens or 256,
        }
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "lm_eval", "--model=local-completions", "--tasks=gate"),
            *(f"--model_args={json.dumps(model)}", f"--include_path={folder}"),
            f"--output_path={folder / 'out'}",
            *([f"--limit={options.limit}"] if options.limit else []),
            env=os.environ | {"OPENAI_API_KEY": api_key or ""},
            stdout=2,  # Standard output is kept for the result.
        )
        status = await process.wait()
        trial = _read(folder, status)
    series = Series(length=None, min_score=options.passing_score, trials=[trial])
    return Result(kind="gsm8k", url=server.url, model=server.model, lengths=[series])


def _data(folder: Path | None) -> dict[str, object]:
    if folder is None:
        return {}
    for suffix, loader in ((".jsonl", "json"), (".parquet", "parquet")):
        files = {
            split: sorted(map(str, folder.resolve().glob(f"{split}*{suffix}")))
            for split in ("train", "test")
        }
        if all(files.values()):
            source = {"dataset_path": loader, "dataset_name": None}
            return {**source, "dataset_kwargs": {"data_files": files}}
    raise GateError(f"{folder} needs train*.jsonl and test*.jsonl, or the same as .parquet.")


def _read(folder: Path, status: int) -> Trial:
    files = list(folder.glob("out/**/results_*.json"))
    match json.loads(files[0].read_text()) if files and not status else None:
        case {"results": {"gate": scores}, "n-samples": {"gate": {"effective": count}}}:
            return Trial(seed=0, score=scores[_METRIC], detail=f"{count} questions")
    return Trial(seed=0, score=None, detail=f"lm-eval ended with status {status} and no score")
