"""The size of this machine."""

import os

import psutil


def this_machine() -> tuple[int, int, int]:
    """Cores, GPUs and bytes of memory."""
    cpus = min(psutil.cpu_count(logical=False) or 1, len(os.sched_getaffinity(0)))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    return cpus, len(list(filter(None, visible.split(",")))), psutil.virtual_memory().total
