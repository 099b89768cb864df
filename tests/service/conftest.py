"""A coordinator and two workers with little memory, shared by the tests of a shared cluster."""

import pytest

from tests.faults.rig import Rig
from tests.support import wait_until

MIB = 1 << 20


@pytest.fixture(scope="package")
def _shared():
    with Rig() as rig:
        limits = {"memory_limit": 64 * MIB, "session_memory_limit": 48 * MIB, "spill_limit": 0}
        rig.start(2, coordinator=True, **limits)
        yield rig


@pytest.fixture
def shared(_shared):
    with _shared.borrowed() as rig:
        yield rig


@pytest.fixture
def session(shared):
    """The default session, once it has the workers to itself. What is published goes with it."""
    session = shared.connect()
    for device in session.devices():
        wait_until(lambda x=device: (s := session.stats(x)).sessions == 1 and not s.live_bytes)
    yield session
    with shared.connect() as last:
        for name in last.published():
            last.unpublish(name)
