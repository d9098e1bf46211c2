"""Plain values and pure functions, without I/O. Private."""
