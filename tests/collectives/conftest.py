import pytest

from tests.faults.rig import Gate, Rig


@pytest.fixture
def rig():
    """For a test that harms its workers, or needs settings of its own."""
    with Rig() as rig:
        yield rig


@pytest.fixture(params=["lane", "grpc"])
def bulk(request, monkeypatch):
    """Runs a test with the bulk lane and without. Daemons that it starts inherit the choice."""
    monkeypatch.setenv("FARHAND_BULK", request.param)
    return request.param


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()
