"""A vLLM platform that runs the official CUDA wheel on a CPU."""

import os

# What a CPU engine wants unless its user says otherwise. Engines and their ranks share a few
# cores of one machine, and a forked worker skips the ten seconds that importing vLLM takes.
ENV_DEFAULTS = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "tcp,sm,self",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
}


def register() -> str | None:
    """vLLM's entry point. Every vLLM process calls it, so it is inert unless asked for."""
    if os.environ.get("KVFERRY_CPU") != "1":
        return None
    for name, value in ENV_DEFAULTS.items():
        os.environ.setdefault(name, value)
    return "kvferry_engines.cpu.platform.CpuPlatform"
