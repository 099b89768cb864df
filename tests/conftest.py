import pytest

import farhand as fh


@pytest.fixture(params=["local"])
def device(request):
    """Runs a test with the local device as the default, and again with a worker."""
    yield fh.asarray(0).device
