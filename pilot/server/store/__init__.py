"""The server's SQLite store: its format, its records, and buffered access to it."""
