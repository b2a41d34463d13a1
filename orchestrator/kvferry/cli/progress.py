"""Shows how far each process has come in starting, as its log tells it."""

import re
import time
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kvferry_deploy.deployment import Deployment
from kvferry_deploy.plan import ROUTER
from kvferry_deploy.status import SUPERVISOR, ProcessStatus, State, Status

REPEAT_S = 30.0  # Off a terminal, a long stage is reported again this often.

_STAGES = {  # In order.
    "starting": "",
    "waiting for the replica's other members": r"other members of",
    "waiting for a shared device": r"which shares a device",
    "reading the model's configuration": r"non-default args|Resolved architecture",
    "starting workers": r"Initializing a V1 LLM engine",
    "loading weights": r"Loading model|Starting to load model|Loading safetensors",
    "compiling and sizing the cache": r"Model loading took",
    "warming up": r"KV cache size|Capturing CUDA graphs",
    "starting the HTTP server": r"init engine .* took|Supported tasks",
    "waiting for a first handoff": r"Application startup complete|Starting vLLM server",
}


class Progress:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._console = Console(stderr=True, highlight=False)
        self._live = Live(console=self._console, auto_refresh=False)
        self._began = time.monotonic()
        self._stages: dict[str, int] = {}
        self._printed: dict[str, tuple[str, float]] = {}

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def show(self, status: Status) -> None:
        elapsed_s = time.monotonic() - self._began
        table = Table.grid(padding=(0, 2))
        for process in status.processes:
            stage, note = self._describe(process)
            width = max(self._console.width - 60, 10)
            table.add_row(process.name, stage, Text(note[:width], style="dim", no_wrap=True))
            last_stage, last_s = self._printed.get(process.name, ("", 0.0))
            is_due = process.state is State.STARTING and elapsed_s - last_s > REPEAT_S
            if not self._console.is_terminal and (stage != last_stage or is_due):
                self._printed[process.name] = stage, elapsed_s
                line = f"[{elapsed_s:4.0f} s] {process.name}: {stage}"
                self._console.out(f"{line} ({note})" if is_due and note else line)
        table.add_row("", f"{elapsed_s:.0f} s")
        self._live.update(table, refresh=self._console.is_terminal)

    def _describe(self, process: ProcessStatus) -> tuple[str, str]:
        if process.state is not State.STARTING:
            return process.state.value, process.detail
        if process.role == ROUTER:
            return "waiting for the engines", process.detail
        if process.role == SUPERVISOR or process.host is None:
            return "waiting for the scheduler", process.detail
        lines = [line for _, line in self._deployment.logs([process.name], 200, follow=False)]
        text = "\n".join(lines)
        seen = [i for i, pattern in enumerate(_STAGES.values()) if re.search(pattern, text)]
        index = self._stages[process.name] = max(*seen, self._stages.get(process.name, 0))
        if index == len(_STAGES) - 1 or not lines:
            return list(_STAGES)[index], process.detail
        return list(_STAGES)[index], re.sub(r"^.*?\.py:\d+\] ", "", lines[-1]).strip()
