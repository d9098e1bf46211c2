"""Quantiles of any number of values, in bounded memory."""

import math

_BUCKETS_PER_DOUBLING = 32  # so a quantile is at most 2% too high, and never too low


class Spread:
    __slots__ = ("_buckets", "count")

    def __init__(self) -> None:
        self.count = 0
        self._buckets: dict[float, list[float]] = {}  # each with its count and its largest value

    def add(self, value: float) -> None:
        self.count += 1
        key = math.log2(value) * _BUCKETS_PER_DOUBLING // 1 if value > 0 else -math.inf
        if bucket := self._buckets.get(key):
            bucket[0] += 1
            if value > bucket[1]:
                bucket[1] = value
        else:
            self._buckets[key] = [1, value]

    def at_most(self, share: float = 1.0) -> float:
        """A value that this share of them does not exceed; 0 if there are none."""
        left, value = float(math.ceil(round(share * self.count, 6))), 0.0
        for _, (count, value) in sorted(self._buckets.items()):  # noqa: B007
            if (left := left - count) <= 0:
                break
        return value
