"""Decides when to buy allocations, and accounts for their use."""
