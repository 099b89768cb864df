"""Several savers in storage that has no locks of its own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

import farhand as fh
from farhand_core.files import access, locks
from farhand_core.files.cache import BlockCache
from farhand_core.files.stores import Store


@pytest.fixture
def bucket(monkeypatch):
    """The URL of a folder in this process's memory."""
    monkeypatch.setattr(access, "_start_pruning", lambda: None)
    monkeypatch.setattr(locks, "_LONGEST_PAUSE", 0.01)
    yield "memory://locks/run"
    access._store.cache_clear()
    fsspec.filesystem("memory").rm("/locks", recursive=True)


def test_one_holds_the_lock_at_a_time(bucket):
    inside = threading.Lock()

    def visit(_):
        store = Store(bucket, BlockCache())
        with store.locked(""):
            assert inside.acquire(blocking=False)
            threading.Event().wait(0.002)
            inside.release()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(visit, range(15)))
    assert Store(bucket, BlockCache()).names("") == []


def test_a_holder_that_stalls_is_passed(bucket, monkeypatch):
    monkeypatch.setattr(locks, "_STALE_SECONDS", 0.05)
    checkpoint = fh.Checkpoint(bucket, fh.Variable(1.0), keep=1)
    with Store(bucket, BlockCache()).locked(""):
        assert [checkpoint.save(), checkpoint.save(), checkpoint.restore()] == [1, 2, 2]
    assert len(Store(bucket, BlockCache()).names("")) == 2
