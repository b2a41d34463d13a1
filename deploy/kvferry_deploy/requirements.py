"""Installs, beside a carried kvferry, those of the named distributions that the image lacks."""

import os
import re
import subprocess
import sys
from importlib import metadata

from kvferry_deploy.unpacker import CARRIED


def folder() -> str:
    """Only the router looks here, so nothing shadows a library of an engine on the same node."""
    return f"{os.environ[CARRIED]}/router-libraries"


def missing(names: list[str]) -> list[str]:
    """As requirements, with the versions that kvferry asks for."""
    asked = {re.split(r"[^\w.-]", line)[0]: line for line in metadata.requires("kvferry") or ()}
    return [asked.get(name, name) for name in names if not any(metadata.distributions(name=name))]


def main(names: list[str]) -> str | None:
    if not (needed := missing(names)):
        return None
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder()]
    if subprocess.run([*pip, *needed], check=False).returncode == 0:
        return None
    return (
        f"kvferry: the router needs {', '.join(needed)}, which {sys.executable} lacks and could "
        "not install. Install them there, or use an image from `kvferry render --to image`."
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
