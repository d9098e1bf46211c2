"""The worker: a state machine and the shell that runs its tasks. Private."""
