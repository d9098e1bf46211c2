"""What the allocator wants done. Store its changes before carrying out any of these."""

from collections.abc import Sequence
from typing import NamedTuple

from autoalloc.backends.base import Order
from autoalloc.queue import Site


class Submit(NamedTuple):
    """Submit an allocation, and pass the result to `Allocator.submitted`."""

    order: Order


class List(NamedTuple):
    """List a site's allocations, and pass the result to `Allocator.listed`."""

    site: Site
    orders: Sequence[Order]
    asked: float = 0.0  # what the listing shows is no older than this


class Cancel(NamedTuple):
    """Cancel an allocation, and pass the result to `Allocator.canceled`."""

    order: Order
    batch_id: str


class ReadLogs(NamedTuple):
    """Read an allocation's logs, and pass them to `Allocator.logs_read`."""

    order: Order


class Discard(NamedTuple):
    """Remove the files of an allocation that has ended."""

    order: Order


Effect = Submit | List | Cancel | ReadLogs | Discard
