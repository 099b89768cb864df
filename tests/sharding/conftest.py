"""Four workers for all tests of meshes. A test fails if it leaves a tensor or an error behind."""

import pytest

import farhand as fh
from tests import forking
from tests.leaks import Census

PLUGINS = ["tests.faults.plugin", "tests.sharding.plugin"]


@pytest.fixture(scope="package")
def _four_workers():
    with forking.fresh_processes():  # so that no two iterate over a set in the same order
        cluster = fh.LocalCluster(4, threads=1, plugins=PLUGINS)
    with cluster:
        yield cluster


@pytest.fixture(scope="module")
def _census(_four_workers):
    with fh.connect(_four_workers) as session:
        yield Census(session)


@pytest.fixture
def mesh(session):
    """Three workers that split everything."""
    return fh.Mesh(session.devices()[:3], min_shard_bytes=0)


@pytest.fixture
def grid(session):
    return fh.Mesh(session.devices(), axes={"data": 2, "model": 2}, min_shard_bytes=0)
