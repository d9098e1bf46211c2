"""The server's contact with the world: its socket, clock, log, folder and threads."""
