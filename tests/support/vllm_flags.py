"""Describes the installed vLLM's `serve` flags, in the form that the catalog stores them.

python -m tests.support.vllm_flags > orchestrator/kvferry/catalog/data/flags/VERSION.json
"""

import argparse
import contextlib
import json
import sys


def serve_parser():
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser())


def _kind(action):
    if action.nargs == 0:
        return "boolean" if _negations(action) else "switch"
    if action.nargs in ("+", "*"):
        return "list"
    if isinstance(action, argparse._AppendAction):
        return "repeated"
    if isinstance(_parsed(action, "word"), str):
        return "text"
    if "JSON string" in (action.help or ""):
        return "json"
    if isinstance(_parsed(action, "0.5"), float):
        return "text" if action.type is json.loads else "number"
    return "integer" if isinstance(_parsed(action, "7"), int) else "text"


def _parsed(action, text):
    with contextlib.suppress(Exception):
        return (action.type or str)(text)


def _negations(action):
    name = action.option_strings[0].removeprefix("--")
    first, _, rest = name.partition("-")
    opposite = {"enable": "disable", "disable": "enable"}.get(first)
    return [o for o in action.option_strings if o in (f"--no-{name}", f"--{opposite}-{rest}")]


def describe():
    table = {}
    for action in serve_parser()._actions:
        if not action.option_strings or action.dest == "help":
            continue
        name, *others = action.option_strings
        entry = {"kind": _kind(action)}
        if aliases := [o.lstrip("-") for o in others if o not in _negations(action)]:
            entry["aliases"] = aliases
        if negations := [o[2:] for o in _negations(action) if not o.startswith("--no-")]:
            entry["negations"] = negations
        if action.choices:
            entry["choices"] = sorted(map(str, action.choices))
        table[name.lstrip("-")] = entry
    return dict(sorted(table.items()))


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        flags = describe()
    rows = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in flags.items())
    print("{\n" + ",\n".join(rows) + "\n}")
