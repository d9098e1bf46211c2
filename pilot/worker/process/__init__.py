"""Starts, measures and ends processes."""
