"""Ways to leave a part of a test to `make test-slow`."""

import pytest


def slow(*values):
    """Marks one case of a parametrised test."""
    return pytest.param(*values, marks=pytest.mark.slow)


def in_rounds(few, many):
    """Gives a test `rounds`: a few in `make test`, and many in `make test-slow`."""
    return pytest.mark.parametrize("rounds", [few, slow(many)])
