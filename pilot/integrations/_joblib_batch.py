"""Runs one batch of joblib's on its node. Stored calls name `run`, so it keeps its place."""

import os
import time
from collections.abc import Callable
from typing import Any

Batch = Callable[[], list[Any]]


def run(batch: Batch) -> tuple[list[Any], float]:
    """The results, and how many seconds they took."""
    # A nested `n_jobs=-1` then means this call's CPUs, also where the worker does not pin tasks.
    os.environ["LOKY_MAX_CPU_COUNT"] = os.environ["PQ_CPUS"]
    began = time.perf_counter()
    return batch(), time.perf_counter() - began
