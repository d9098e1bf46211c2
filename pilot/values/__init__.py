"""Large values of function calls, as files beside the store."""
