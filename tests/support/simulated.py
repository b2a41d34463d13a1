"""A simulated deployment, started as a user starts one."""

import contextlib
import json

from tests.support.cli import free_port, kvferry

SPLIT = {"model": "zai-org/GLM-5.2-FP8", "hardware": "sim", "prefill": {}, "decode": {}}


@contextlib.contextmanager
def serving(folder, topology):
    """Yields its URL. The topology is in `folder`, as t.yaml."""
    file, port = folder / "t.yaml", free_port()
    env = {"KVFERRY_STATE_DIR": str(folder / "state")}
    file.write_text(json.dumps(topology))
    try:
        done = kvferry("up", file, "--detach", "--port", port, env=env)
        assert done.returncode == 0, done.stderr
        yield f"http://127.0.0.1:{port}"
    finally:
        kvferry("down", file, env=env)
