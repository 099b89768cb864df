import threading

import pytest

from tests.coordination.harness import Harness
from tests.faults.rig import GRACE
from tests.support import wait_until


@pytest.fixture
def harness(monkeypatch):
    # A goodbye and a timeout's verdict are to arrive, even if the machine stalls meanwhile.
    monkeypatch.setattr("farhand_coordination.agent._GOODBYE_SECONDS", GRACE)
    monkeypatch.setattr("farhand_coordination.calls._VERDICT_SECONDS", GRACE)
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
