import pytest


@pytest.fixture(params=["lane", "grpc"])
def bulk(request, monkeypatch):
    """Runs a test with the bulk lane and without. Daemons that it starts inherit the choice."""
    monkeypatch.setenv("FARHAND_BULK", request.param)
    return request.param
