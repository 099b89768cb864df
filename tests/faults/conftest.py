import pytest

from tests.faults.rig import Rig


@pytest.fixture(scope="session")
def _lasting_rig():
    with Rig() as rig:
        rig.start(2, coordinator=True, memory_limit="1GiB")
        yield rig


@pytest.fixture
def shared(_lasting_rig):
    """A coordinator and two workers, for a test that leaves them running."""
    with _lasting_rig.borrowed() as rig:
        yield rig
