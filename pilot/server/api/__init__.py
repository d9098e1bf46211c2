"""What clients can ask of the server."""
