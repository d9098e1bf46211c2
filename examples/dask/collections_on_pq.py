"""A Dask array and a bag, computed by pq's tasks. Run: python collections_on_pq.py"""

import dask.array
import dask.bag

from pilot import Client

samples = dask.array.random.default_rng(0).random((2000, 2000), chunks=1000)
numbers = dask.bag.range(1000, npartitions=4)

with Client() as pq, pq.executor(time="5m") as pool:
    print(f"mean {samples.mean().compute(scheduler=pool.options(cpus=2)):.2f}")
    print("squares", numbers.map(lambda n: n * n).sum().compute(scheduler=pool))
