"""The server's side of `pq report`. `answers` puts it together, in slices."""
