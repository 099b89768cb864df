import threading

import pytest

from tests.coordination.harness import Harness
from tests.support import wait_until


@pytest.fixture
def harness():
    before = set(threading.enumerate())
    with Harness() as harness:
        yield harness
    wait_until(lambda: set(threading.enumerate()) <= before)


@pytest.fixture
def coordinator(harness):
    return harness.coordinator()


@pytest.fixture(scope="module")
def shared_coordinator():
    """For tests that can run after one another: ended tasks and other keys don't disturb them."""
    with Harness() as harness:
        yield harness.coordinator()
