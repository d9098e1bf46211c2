"""Workers of release 0.1.0 import this path; see `pilot.protocol.legacy`."""

from pilot.protocol.legacy import ReturningPool as Pool

__all__ = ["Pool"]
