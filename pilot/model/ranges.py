"""The task ids of an array, held as ranges however many they are."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate, pairwise

from pilot.model import limits
from pilot.model.errors import Refused

Span = tuple[int, int, int]  # start, stop and step, as for `range`

_MOST_INTERLEAVED = 1_000_000


def parse_array(text: str) -> tuple[Span, ...]:
    """Spans from `1-100,200-300:10`."""
    ranges = []
    for word in text.split(","):
        found = re.fullmatch(r"(\d{1,18})(?: *- *(\d{1,18})(?::(\d{1,18}))?)?", word.strip(), re.A)
        if not found:
            hint = " For a limit such as %4, use --max-parallel." if "%" in word else ""
            raise Refused(f"'{word}' is not a range. Write it like 1-100,200-300:10.{hint}")
        first, last, step = int(found[1]), int(found[2] or found[1]), int(found[3] or 1)
        if last < first or not step:
            raise Refused(f"The range '{word}' is empty. Count upwards, in steps of 1 or more.")
        ranges.append(range(first, last + 1, step))
    return spans_of_ranges(ranges)


def spans_of_ranges(ranges: Iterable[range]) -> tuple[Span, ...]:
    """Ascending spans with the ids of these ranges, each id once."""
    rising = sorted((r if r.step > 0 else r[::-1] for r in ranges if r), key=lambda r: r.start)
    if all(a[-1] < b[0] for a, b in pairwise(rising)):
        return check_spans(tuple((r.start, r[-1] + 1, r.step) for r in rising))
    if sum((r[-1] - r[0]) // r.step + 1 for r in rising) > _MOST_INTERLEAVED:
        raise Refused("The array's ranges overlap. Write ranges this long so that they do not.")
    return spans_of_ids(task for r in rising for task in r)


def spans_of_ids(ids: Iterable[int]) -> tuple[Span, ...]:
    spans: list[Span] = []
    for task in sorted(set(ids)):
        if spans and spans[-1][1] == task:
            spans[-1] = (spans[-1][0], task + 1, 1)
        else:
            spans.append((task, task + 1, 1))
    return check_spans(tuple(spans))


def check_spans(spans: tuple[Span, ...]) -> tuple[Span, ...]:
    if not spans:
        raise Refused("The array is empty. Give it at least one task.")
    floor = total = 0
    for start, stop, step in spans:
        if not (floor <= start < stop <= limits.TASK_ID and 0 < step <= limits.TASK_ID):
            raise Refused(f"An array's task ids must lie between 0 and {limits.TASK_ID - 1}.")
        floor = stop
        total += len(range(start, stop, step))
    if total > limits.ARRAY_TASKS:
        raise Refused(
            f"The array has {total:,} tasks; the limit is {limits.ARRAY_TASKS:,}. "
            "Split it into several jobs."
        )
    return spans


def have_same_ids(one: tuple[Span, ...], other: tuple[Span, ...]) -> bool:
    """However the ranges were written."""
    left, right = ([range(*span) for span in reversed(spans)] for spans in (one, other))
    while left and right:
        shared = min(len(left[-1]), len(right[-1]))
        if left[-1][:shared] != right[-1][:shared]:
            return False
        for ranges in left, right:
            if rest := ranges.pop()[shared:]:
                ranges.append(rest)
    return not (left or right)


def format_array(spans: tuple[Span, ...]) -> str:
    """As `parse_array` reads it."""
    words = []
    for ids in (range(*span) for span in spans):
        step = f":{ids.step}" if ids.step > 1 else ""
        words.append(f"{ids[0]}-{ids[-1]}{step}" if len(ids) > 1 else str(ids[0]))
    return ",".join(words)


class TaskIds:
    """Maps between task ids and their positions, which count from 0."""

    __slots__ = ("_ranges", "_starts", "count", "spans")

    def __init__(self, spans: tuple[Span, ...]) -> None:
        self.spans = spans
        self._ranges = [range(*span) for span in spans]
        self._starts = [0, *accumulate(map(len, self._ranges))]
        self.count = self._starts.pop()

    def at(self, position: int) -> int:
        index = bisect_right(self._starts, position) - 1
        return self._ranges[index][position - self._starts[index]]

    def between(self, start: int, stop: int) -> list[range]:
        """The ids at these positions."""
        first, end = bisect_right(self._starts, start) - 1, bisect_right(self._starts, stop - 1)
        parts = zip(self._ranges[first:end], self._starts[first:end], strict=True)
        return [ids[max(start - offset, 0) : stop - offset] for ids, offset in parts]

    def position(self, task: int) -> int | None:
        index = bisect_right(self.spans, task, key=lambda span: span[0]) - 1
        if index < 0 or task not in self._ranges[index]:
            return None
        return self._starts[index] + self._ranges[index].index(task)
