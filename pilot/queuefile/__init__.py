"""The queue file: where it is, and what it says."""
