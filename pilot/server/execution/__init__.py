"""Talks to workers: their sessions, the runs that they hold, and what those runs' ends mean."""
