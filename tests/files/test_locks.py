"""Several savers in storage that has no locks of its own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from botocore.exceptions import ClientError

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


@pytest.mark.parametrize(("status", "honours"), [(412, True), (200, False), (501, False)])
def test_a_store_that_skips_or_refuses_conditions_is_locked(bucket, status, honours):
    store = Store(bucket, BlockCache())
    store.fs.pipe_file("/locks/other", b"")

    def call_s3(method, **request):
        if status != 200:
            raise OSError from ClientError({"ResponseMetadata": {"HTTPStatusCode": status}}, method)
        store.fs.pipe_file(request["Key"], request["Body"])

    vars(store.fs).update(protocol="s3", call_s3=call_s3, split_path=lambda path: ("", path, None))
    with store.locked(""):
        assert store.has_conditional_writes() == honours
        assert len(store.fs.find("/locks/run")) == (0 if honours else 1)


def test_a_holder_that_stalls_is_passed(bucket, monkeypatch):
    monkeypatch.setattr(locks, "_STALE_SECONDS", 0.05)
    checkpoint = fh.Checkpoint(bucket, fh.Variable(1.0), keep=1)
    with Store(bucket, BlockCache()).locked(""):
        assert [checkpoint.save(), checkpoint.save(), checkpoint.restore()] == [1, 2, 2]
    assert len(Store(bucket, BlockCache()).names("")) == 2
