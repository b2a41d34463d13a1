"""What stays beside a launched process. Standard library only.

It keeps the process registered with the router. When the process, its owner or another member of
its replica goes away, or the process hangs, it ends whatever is left.
"""

import os
import select
import signal
import socket
import threading
import time
from typing import NoReturn

from kvferry_deploy import control, reaper
from kvferry_deploy.plan import CONTROL_TOKEN, Launch
from kvferry_deploy.refs import Facts, resolve

MARK = "KVFERRY_LAUNCH"
HANG_TIMEOUT = "KVFERRY_HANG_TIMEOUT_S"
HANG_TIMEOUT_S = 300.0  # An engine's first compilation of a kernel can take minutes.
START_SLACK_S = 60.0  # Whoever waits for the start gives up first, with the better message.
REGISTER_INTERVAL_S = 2.0
ORPHAN_GRACE_S = 5.0


class Companion:
    def __init__(
        self, launch: Launch, facts: Facts, tethers: list[socket.socket], has_lifeline: bool
    ) -> None:
        self._launch, self._tethers, self._has_lifeline = launch, tethers, has_lifeline
        self._process_id = os.getpid()
        self._health_url = launch.process.health_url and resolve(launch.process.health_url, facts)
        self._records = {
            resolve(admission.register_url, facts): resolve(admission.record, facts)
            for admission in launch.process.admissions
        }
        self._is_hung = threading.Event()

    def run(self) -> NoReturn:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)  # Leave last, so that nothing is left unwatched.
        for url, record in self._records.items():
            threading.Thread(target=_keep_registered, args=(url, record), daemon=True).start()
        if self._health_url:
            threading.Thread(target=self._watch, args=(self._health_url,), daemon=True).start()
        grace_s = self._wait()
        for connection in self._tethers:
            connection.close()
        reaper.stop(MARK, os.environ[MARK], grace_s)
        os._exit(0)

    def _wait(self) -> float:
        """Returns how long the processes may take to end."""
        watched = [*(tether.fileno() for tether in self._tethers), *[0] * self._has_lifeline]
        while os.getppid() == self._process_id and not self._is_hung.is_set():
            closed, _, _ = select.select(watched, [], [], control.POLL_S)
            if 0 in closed:  # An owner that stops us on purpose first says how much time we have.
                return float(os.read(0, 64) or ORPHAN_GRACE_S)
            if closed:
                print("kvferry: stopping, since another member of the replica has", flush=True)
                break
        return ORPHAN_GRACE_S

    def _watch(self, health_url: str) -> None:
        hang_timeout_s = float(os.environ.get(HANG_TIMEOUT, HANG_TIMEOUT_S))
        deadline = time.monotonic() + self._launch.start_timeout_s + START_SLACK_S
        while time.monotonic() < deadline:
            time.sleep(REGISTER_INTERVAL_S)
            if control.call(health_url).is_success:
                deadline = time.monotonic() + hang_timeout_s
        print(f"kvferry: stopping, since {health_url} has been failing for too long", flush=True)
        self._is_hung.set()


def _keep_registered(url: str, record: str) -> NoReturn:
    """Repeating the record is how a restarted router finds its engines again."""
    while True:
        reply = control.call(url, os.environ[CONTROL_TOKEN], "PUT", record)
        time.sleep(REGISTER_INTERVAL_S if reply.status else control.POLL_S)
