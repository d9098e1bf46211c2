"""The places where allocations come from, behind one interface."""
