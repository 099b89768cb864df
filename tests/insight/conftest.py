import pytest

import farhand as fh
from tests.commands import Background
from tests.insight import plugin


@pytest.fixture
def start(tmp_path):
    with Background(tmp_path) as start:
        yield start


@pytest.fixture(scope="module")
def watched():
    """Two workers with a dashboard, shared by a module's tests."""
    with fh.LocalCluster(
        2, dashboard_port=0, memory_limit="64MiB", plugins=[plugin.__name__]
    ) as cluster:
        yield cluster
