"""`kvferry doctor`: made-up nodes for the hardware, and real transfers."""

import json
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvferry.doctor import transfer
from kvferry.doctor.node import Node
from tests.deploy.rigs.network import network
from tests.deploy.rigs.programs import ROOT, run
from tests.support.cli import COMMAND, kvferry

SMALL = ("--size-mib", 8, "--json")
PORT = "sys/class/infiniband/mlx5_0/ports/1"
RDMA = {
    f"{PORT}/state": "4: ACTIVE",
    f"{PORT}/rate": "400 Gb/sec",
    f"{PORT}/link_layer": "Ethernet",
}


def node(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return Node(folder)


def verdicts(results):
    return {result.subject: (result.verdict, result.detail) for result in results}


def test_nvidia_devices_are_counted_and_busy_ones_named(tmp_path, monkeypatch):
    rows = "580.1, NVIDIA H200, 1, 143771\\n580.1, NVIDIA H200, 90000, 143771\\n"
    found = node(tmp_path, {"dev/nvidiactl": "", "nvidia-smi": f"#!/bin/sh\nprintf '{rows}'"})
    monkeypatch.setenv("PATH", str(tmp_path))
    assert found.platform() == "cuda"
    assert verdicts(found.devices("cuda", 2))["driver"][0] == "failure"  # It cannot be run yet.
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert verdicts(found.devices("cuda", 2)) == {
        "driver": ("ok", "cuda 580.1"),
        "devices": ("warning", "2 x NVIDIA H200; in use: 1"),
    }
    assert verdicts(found.devices("cuda", 8))["devices"][0] == "failure"


def test_amd_and_ascend_devices_are_read_from_their_drivers_files(tmp_path):
    kfd = "sys/class/kfd/kfd/topology/nodes/{}/properties"
    files = {kfd.format(n): f"gfx_target_version {v}\n" for n, v in enumerate((0, 90402, 90010))}
    files |= dict.fromkeys(("dev/kfd", "dev/davinci0", "dev/davinci1", "dev/davinci_manager"), "")
    found = node(tmp_path, files)
    assert verdicts(found.devices("rocm", 2))["devices"] == ("ok", "1 x gfx942, 1 x gfx90a")
    assert verdicts(found.devices("ascend", 2))["driver"][0] == "failure"
    node(tmp_path, {"usr/local/Ascend/driver/version.info": "Version=25.2.0\n"})
    assert verdicts(found.devices("ascend", 2)) == {
        "driver": ("ok", "ascend 25.2.0"),
        "devices": ("ok", "2 x die"),
    }


def test_rdma_needs_an_active_port_that_can_be_opened_and_memory_to_pin(tmp_path, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (64 << 10, 64 << 10))
    found = Node(tmp_path)
    assert [found.rdma([], spans).verdict for spans in (False, True)] == ["ok", "warning"]
    assert (found.memlock().verdict, found.shared_memory().verdict) == ("ok", "failure")
    node(tmp_path, RDMA)
    assert "cannot be opened" in found.rdma([], True).detail
    assert found.memlock().verdict == "failure"
    node(tmp_path, {"dev/infiniband/uverbs0": "", "proc/self/status": "CapEff:\t4000"})
    assert found.rdma(["mlx5_0:1"], True).detail == "mlx5_0 (Ethernet, 400 Gb/sec)"
    assert found.memlock().verdict == "ok"
    assert found.rdma(["mlx5_0", "mlx5_1"], True).detail == "no active port on mlx5_1"
    assert found.interface("nonesuch").verdict == "failure"


@pytest.mark.parametrize(
    ("change", "allows_tcp", "verdict"),
    [
        ({"transport": "50% on rc_mlx5/mlx5_0:1 and 50% on rc_mlx5/mlx5_1:1"}, False, "ok"),
        ({"transport": "cuda_copy, tcp/eth0"}, False, "failure"),
        ({"transport": "tcp/eth0"}, True, "ok"),
        ({"transport": "unknown"}, False, "warning"),
        ({"is_intact": False}, True, "failure"),
    ],
)
def test_a_transfer_is_judged_by_its_bytes_and_its_transport(change, allows_tcp, verdict):
    outcome = {"direction": "read", "num_bytes": 1, "bytes_per_s": 1, "is_intact": True}
    assert transfer.judge(outcome | {"transport": "x"} | change, allows_tcp).verdict == verdict


@pytest.mark.parametrize(
    ("listed", "is_asked"), [("tcp,self", True), ("cuda_copy,cuda_ipc,tcp", False), (None, False)]
)
def test_tcp_is_asked_for_only_if_nothing_faster_is_allowed(listed, is_asked):
    assert (
        transfer.Route("nixl", "cuda", envs={"decode": {"UCX_TLS": listed}}).asks_for_tcp
        is is_asked
    )


def test_a_real_read_between_two_hosts_that_falls_back_to_tcp_fails_on_both():
    with network() as net, ThreadPoolExecutor() as pool:
        hosts = {"--listen": net.add_host(), "--peer": net.add_host()}
        address = f"{hosts['--listen'].address}:7000"

        def end(option):
            words = [*hosts[option].prefix, *COMMAND, "doctor", option, address, *SMALL]
            # Namespaces of one machine could still read each other's memory.
            return run(*words, env={"UCX_TLS": "^sm"}, check=False)

        for result in pool.map(end, hosts):
            report = json.loads(result.stdout)
            assert result.returncode == 1 and "fell back to TCP" in report["results"][-1]["fix"]
            measured = report["transfer"]
            assert (measured["transport"], measured["direction"]) == ("tcp/eth0", "read")
            assert measured["is_intact"] and measured["bytes_per_s"] > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("words", "direction"),
    [
        (["demo"], "read"),
        (["--connector", "nixl-push"], "write"),
        (["--connector", "moriio"], "write"),
        (["--connector", "moriio-read"], "read"),
    ],
)
def test_a_real_transfer_on_this_machine_goes_the_connectors_way(words, direction):
    path = os.fspath(ROOT / "tests/support/mori_stand_in")
    result = kvferry("doctor", *words, "--allow-tcp", *SMALL, env={"PYTHONPATH": path})
    measured = json.loads(result.stdout)["transfer"]
    assert result.returncode == 0 and measured["transport"] != "unknown"
    assert measured["is_intact"] and measured["direction"] == direction


def test_a_wrong_call_and_an_end_that_waits_in_vain_are_explained():
    assert "is not HOST:PORT" in kvferry("doctor", "--peer", "node").stderr
    assert json.loads(kvferry("doctor", "sim", "--json").stdout)["transfer"] == {}
    alone = transfer.examine(
        transfer.Route("nixl", "cpu"), {"prefill": ("127.0.0.1", 0)}, 1, False, timeout_s=0.5
    )
    assert alone[0].detail == "no transfer was complete within 0.5 s"
