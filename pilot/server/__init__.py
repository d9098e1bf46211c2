"""The server: a state machine, its store, and the shell around them. Private."""
