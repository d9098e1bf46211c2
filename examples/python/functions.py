"""Estimates pi from function calls on the workers. Run: python functions.py"""

import random

from pilot import Client

THROWS = 100_000


def hits(seed):
    draw = random.Random(seed).random
    return sum(draw() ** 2 + draw() ** 2 < 1 for _ in range(THROWS))


with Client() as pq, pq.executor(time="1m") as pool:
    counts = list(pool.map(hits, range(20)))

print(f"pi is about {4 * sum(counts) / (THROWS * len(counts)):.2f}")
