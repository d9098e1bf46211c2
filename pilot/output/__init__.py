"""Tasks' output on disk: where it goes, and how it is written and read."""
