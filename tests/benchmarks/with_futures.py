"""Parsl's HighThroughputExecutor and Dask's LocalCluster: `with_futures.py MEASURE parsl|dask`.

Both start commands from a Python function, which is faster than Parsl's `bash_app`.
"""

import contextlib
import logging
import sys

import common as c


def nothing(_before=None):
    return None


def true(_before=None):
    import subprocess

    subprocess.run(["/bin/true"], check=True)


@contextlib.contextmanager
def parsl_pool(slots):
    import parsl
    from parsl.providers import LocalProvider

    executor = parsl.HighThroughputExecutor(
        address="127.0.0.1",
        max_workers_per_node=slots,
        cores_per_worker=0.01,
        provider=LocalProvider(init_blocks=1, max_blocks=1),
    )
    with parsl.load(parsl.Config([executor], initialize_logging=False)):
        apps = {function: parsl.python_app(function) for function in (nothing, true)}
        yield lambda function, *before: apps[function](*before)


@contextlib.contextmanager
def dask_client(slots):
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with (
        LocalCluster(n_workers=2, threads_per_worker=slots // 2, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


@contextlib.contextmanager
def dask_pool(slots):
    with dask_client(slots) as client:
        yield lambda function, *before: client.submit(function, *before, pure=False)


def rate(function, slots, count):
    with POOL(slots) as submit:

        def call(times):
            futures = [submit(function) for _ in range(times)]
            if POOL is dask_pool:  # one by one, each result would cost a round trip
                futures[0].client.gather(futures)
            else:
                for future in futures:
                    future.result()

        call(20 * slots)
        return count / c.timed(lambda: call(count))


def chain():
    with POOL(c.FUNCTION_SLOTS) as submit:

        def run(links):
            future = submit(true)
            for _ in range(links - 1):
                future = submit(true, future)
            future.result()

        run(20)
        return c.timed(lambda: run(c.LINKS)) / c.LINKS * 1000


if __name__ == "__main__":
    POOL = {"parsl": parsl_pool, "dask": dask_pool}[sys.argv[2]]
    c.drive(
        {
            "commands": lambda: rate(true, c.SLOTS, c.TASKS),
            "functions": lambda: rate(nothing, c.FUNCTION_SLOTS, c.CALLS),
            "chain": chain,
        }
    )
