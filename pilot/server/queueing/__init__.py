"""Keeps the waiting tasks, and says where each may run."""
