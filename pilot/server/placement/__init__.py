"""Decides which waiting task starts on which worker."""
