"""What clients are shown. Nothing here changes the state."""
