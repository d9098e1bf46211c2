"""Function calls, in Python processes that stay warm between them."""
