"""Finds the ports of a plan that something on this machine already holds."""

import contextlib
import errno

import psutil

from kvferry_deploy import network
from kvferry_deploy.plan import Plan, Process
from kvferry_deploy.status import DeployError


def require_free_ports(plan: Plan, processes: list[Process]) -> None:
    problems = []
    for process in processes:
        is_router = process is plan.router
        address = plan.gateway.listen_address if is_router else plan.addresses[process.host]
        fix = "pass --port" if is_router else "set `base_port` in a site file"
        for use, port in process.ports.items():
            where = f"port {port} ({process.name}, {use})"
            try:
                network.listen(address, port).close()
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    problems.append(f"{where} is in use{_holder(port)}. Free it, or {fix}.")
                else:
                    problems.append(f"{where} cannot be opened on {address}: {error.strerror}.")
    if problems:
        raise DeployError("\n".join([*problems, "Nothing was started."]))


def _holder(port: int) -> str:
    with contextlib.suppress(psutil.Error):
        for connection in psutil.net_connections("tcp"):
            if connection.pid and connection.laddr and connection.laddr.port == port:
                return f" by {psutil.Process(connection.pid).name()} (pid {connection.pid})"
    return ""
