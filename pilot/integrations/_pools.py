"""Hydra programs of release 0.1.0 import this path; see `pilot.protocol.legacy`."""

from pilot.integrations._executors import Executors as Pools

__all__ = ["Pools"]
