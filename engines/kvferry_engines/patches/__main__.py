"""`kvferry patch` for an engine's image, where only the standard library is sure to be."""

import argparse
from pathlib import Path

from kvferry_engines.patches import command


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m kvferry_engines.patches", description="Patch the source of vLLM."
    )
    parser.add_argument(
        "action", nargs="?", default="status", help="list, status, diff, apply or revert"
    )
    parser.add_argument("ids", nargs="*", default=[], metavar="ID", help="the patches")
    parser.add_argument(
        "--require", action="store_true", help="fail unless each patch is applied or present"
    )
    parser.add_argument("--root", type=Path, help="a vllm folder, in place of the installed one")
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_intermixed_args()
    return command.run(args.action, args.ids, args.root, args.require, args.json)


if __name__ == "__main__":
    raise SystemExit(main())
