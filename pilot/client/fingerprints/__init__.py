"""The parts of `pilot.client.identity`: digests of values, and of the code that they reach."""
