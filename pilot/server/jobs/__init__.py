"""Accepts jobs, finds them, and takes them from submission to their end."""
