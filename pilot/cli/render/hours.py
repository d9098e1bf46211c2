"""The table of paid and used hours, for the terminal and the page alike."""

from collections.abc import Iterator, Sequence

from pilot.protocol.views import Hours, QueueUse, total_hours

HEADERS = ("QUEUE", "UNIT", ">PAID", ">USED", ">IDLE", ">USE", "BUDGET")


def hours_rows(queues: Sequence[QueueUse]) -> Iterator[list[str | None]]:
    for queue in queues:
        yield from _rows(queue["name"], queue["node_hours"], queue["gpu_hours"], queue["budget"])
    if len(queues) > 1:
        nodes, gpus = (
            total_hours(q["node_hours"] for q in queues),
            total_hours(q["gpu_hours"] for q in queues),
        )
        yield from _rows("(all)", nodes, gpus, None)


def _rows(name: str, nodes: Hours, gpus: Hours, budget: float | None) -> Iterator[list[str | None]]:
    left = None
    if budget is not None:
        left = f"{amount(max(budget - nodes['paid'], 0), budget)} of {budget:g} left"
    yield [name, "node-hours", *_cells(nodes), left]
    if gpus["paid"]:
        yield [name, "GPU-hours", *_cells(gpus), None]


def _cells(hours: Hours) -> list[str | None]:
    parts = (hours["paid"], hours["used"], hours["idle"])
    return [*(amount(part, hours["paid"]) for part in parts), use(hours)]


def amount(hours: float, whole: float) -> str:
    """Hours as text, with more decimals if `whole` is under one, so that seconds still show."""
    return f"{hours:.4f}" if 0 < whole < 1 else f"{hours:,.2f}"


def use(hours: Hours) -> str | None:
    return f"{hours['used'] / hours['paid']:.0%}" if hours["paid"] else None
