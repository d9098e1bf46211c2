"""Allocations on this machine, or in the batch job that the server runs in."""
