"""The `pq` command: parse, call, print. Private."""
