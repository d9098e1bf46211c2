"""The screens of `pq top`. They are lines of text; only `app` knows the terminal's library."""
