"""Buys and releases allocations for work it knows only as demand. Private."""
