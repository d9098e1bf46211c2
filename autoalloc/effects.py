"""What the allocator asks for. None of it may happen before its cause has been stored."""

from collections.abc import Sequence
from typing import NamedTuple

from autoalloc.backends.base import Order

Site = tuple[str, str | None]


class Submit(NamedTuple):
    """Answer with `Allocator.submitted`."""

    order: Order


class List(NamedTuple):
    """Answer with `Allocator.listed`."""

    site: Site
    orders: Sequence[Order]


class Cancel(NamedTuple):
    """Answer with `Allocator.canceled`."""

    order: Order
    batch_id: str


class ReadLogs(NamedTuple):
    """Answer with `Allocator.logs_read`."""

    order: Order


class Discard(NamedTuple):
    order: Order


Effect = Submit | List | Cancel | ReadLogs | Discard
