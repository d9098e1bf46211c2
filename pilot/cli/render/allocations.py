"""Allocations as the rows of a table."""

from pilot.cli.render.rows import allocation_note, elapsed
from pilot.cli.render.table import state_cell
from pilot.protocol.views import AllocationView

ALLOCATION_HEADERS = ("QUEUE", "STATE", "BATCH_ID", ">NODES", ">WORKERS", ">TIME", "NOTE")


def allocation_row(allocation: AllocationView) -> list[object]:
    """It is indented, to stand below its queue."""
    return [
        f"  {allocation['id']}",
        state_cell(allocation["state"]),
        allocation["batch_id"],
        allocation["nodes"],
        allocation["workers"] or None,
        elapsed(allocation["started"] or allocation["submitted"], allocation["ended"]),
        allocation_note(allocation),
    ]
