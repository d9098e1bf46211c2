"""Pools of machines that are reached over SSH, and batch systems behind a login node."""
