"""The worker's event loop, its log, and its connections to the server and other workers."""
