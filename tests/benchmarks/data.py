"""Calls that carry NumPy arrays, on two slots: `data.py MEASURE pq|dask`.

Dask gets every array through `scatter`, whose time counts, as does that of pq's `put`.
"""

import contextlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import common as c
import numpy as np
import with_futures
import with_pq

MB = 1_000_000
SHARING_CALLS, SHARED_BYTES = 1000, 100 * MB
CARRYING_CALLS, CARRIED_BYTES = 50, 20 * MB
TOUCHED_BYTES = 6000 * MB  # more than either system takes


class Pool(NamedTuple):
    submit: Any
    gather: Any
    share: Any  # an array for many calls
    send: Any  # an array for one


@contextlib.contextmanager
def pq_pool():
    with with_pq.server(c.FUNCTION_SLOTS) as client, client.executor() as pool:
        yield Pool(pool.submit, lambda all: [each.result() for each in all], client.put, same)


@contextlib.contextmanager
def dask_pool():
    with with_futures.dask_client(c.FUNCTION_SLOTS) as client:
        yield Pool(
            lambda *call: client.submit(*call, pure=False),
            client.gather,
            lambda array: client.scatter(array, broadcast=True, hash=False),
            lambda array: client.scatter(array, hash=False),
        )


def same(array):
    return array


def look_up(array, index):
    return float(array[index])


def negated(array):
    return -array


@contextlib.contextmanager
def warm_pool():
    with {"pq": pq_pool, "dask": dask_pool}[sys.argv[2]]() as pool:
        pool.gather([pool.submit(negated, np.zeros(9)) for _ in range(200)])
        touch_memory()
        yield pool


def touch_memory():
    """A hypervisor takes back free memory, which would slow whichever system is measured first."""
    np.ones(TOUCHED_BYTES, np.uint8)


def random_array(size):
    return np.random.default_rng().random(size // 8)


def sharing(is_explicit):
    array, results = random_array(SHARED_BYTES), []
    indices = range(0, len(array), len(array) // SHARING_CALLS)

    def run():
        shared = pool.share(array) if is_explicit else array
        results.extend(pool.gather([pool.submit(look_up, shared, index) for index in indices]))

    with warm_pool() as pool:
        seconds = c.timed(run)
    assert results == array[indices].tolist()
    return seconds


def carrying():
    arrays, results = [random_array(CARRIED_BYTES) for _ in range(CARRYING_CALLS)], []

    def run():
        results.extend(pool.gather([pool.submit(negated, pool.send(each)) for each in arrays]))

    with warm_pool() as pool:
        seconds = c.timed(run)
    assert all((-result == array).all() for result, array in zip(results, arrays, strict=True))
    return seconds


def syncing():
    """The least that any system needs which keeps those arguments and results safe on disk."""
    array = random_array(CARRIED_BYTES)

    def write(number):
        with open(str(number), "wb") as file:
            file.write(array)
            file.flush()
            os.fsync(file.fileno())

    touch_memory()
    with ThreadPoolExecutor(4) as threads:
        return c.timed(lambda: list(threads.map(write, range(2 * CARRYING_CALLS))))


if __name__ == "__main__":
    shared = {"sharing": lambda: sharing(True), "implicit": lambda: sharing(False)}
    c.drive(shared | {"carrying": carrying, "syncing": syncing})
