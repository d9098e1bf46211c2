"""The worker: a state machine, and the runtime that carries out its decisions. Private."""
