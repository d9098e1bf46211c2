"""Buys and releases allocations to meet a demand, and knows the batch systems. Not public."""
