"""The server: a state machine, its store, and the I/O around them. Private."""
