import pytest

from tests.faults.rig import Gate, Rig


@pytest.fixture
def rig():
    """For a test that harms its workers."""
    with Rig() as rig:
        yield rig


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


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()
