"""The shared cluster has no data root, so these tests have one of their own."""

import itertools

import pytest

import farhand as fh

_numbers = itertools.count()


@pytest.fixture(scope="package")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("data-root")


@pytest.fixture(scope="package")
def cluster(root):
    with fh.LocalCluster({"worker": 2, "ps": 1}, data_root=root, memory_limit="256MiB") as cluster:
        yield cluster


@pytest.fixture
def folder(root, monkeypatch):
    """A new folder, whose `.name` leads to it both from the workers and from this process."""
    monkeypatch.chdir(root)
    folder = root / f"case-{next(_numbers)}"
    folder.mkdir()
    return folder


@pytest.fixture(params=["worker", "mesh"])
def place(request, session):
    devices = session.devices()
    return devices[0] if request.param == "worker" else fh.Mesh(devices, min_shard_bytes=0)
