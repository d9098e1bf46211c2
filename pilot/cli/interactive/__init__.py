"""The client's end of `pq exec` and `pq run --pty`."""
