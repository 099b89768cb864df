"""The shared cluster has no data root, memory limit or gates, so these tests have their own."""

import itertools

import pytest

import farhand as fh
from tests.faults import plugin

_numbers = itertools.count()


@pytest.fixture(scope="package")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("data-root")


@pytest.fixture(scope="package")
def cluster(root):
    settings = {
        "data_root": root,
        "memory_limit": "128MiB",
        "spill_limit": 0,
        "plugins": [plugin.__name__],
    }
    with fh.LocalCluster({"worker": 2, "ps": 1}, **settings) as cluster:
        yield cluster


@pytest.fixture
def folder(root, monkeypatch):
    """A new name under the data root, which leads there from this process too."""
    monkeypatch.chdir(root)
    return f"case-{next(_numbers)}"
