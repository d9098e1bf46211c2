"""Splits a simulator test's cases between `make test` and `make test-sweeps`."""

import pytest


def first_and_sweep(cases):
    """Parameters, all but the first of which are left to the sweeps."""
    first, *rest = cases
    return [first, *(pytest.param(case, marks=pytest.mark.sweep) for case in rest)]
