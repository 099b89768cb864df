"""Several savers in storage that has no locks of its own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

import farhand as fh
from farhand_core.files import access, locks, manifests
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
        with store.locked("") as check_held:
            assert inside.acquire(blocking=False)
            threading.Event().wait(0.002)
            check_held()
            inside.release()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(visit, range(15)))
    assert Store(bucket, BlockCache()).names("") == []


def test_another_programs_sweep_waits_for_a_commit(bucket, monkeypatch):
    checkpoint = fh.Checkpoint(bucket, fh.Variable(1.0), keep=1)
    checkpoint.save()
    check_present = manifests._check_present

    def sweep_afterwards(*arguments):
        check_present(*arguments)
        with pytest.raises(OSError, match="locked"):
            manifests.sweep(bucket)

    monkeypatch.setattr(locks, "_WAIT_SECONDS", 0.3)
    monkeypatch.setattr(manifests, "_check_present", sweep_afterwards)
    assert checkpoint.save() == checkpoint.restore() == 2


def test_a_save_that_stalls_loses_the_lock_and_commits_nothing(bucket, monkeypatch):
    checkpoint = fh.Checkpoint(bucket, fh.Variable(1.0), keep=1)
    checkpoint.save()
    check_present = manifests._check_present

    def sweep_afterwards(*arguments):
        check_present(*arguments)
        manifests.sweep(bucket)

    monkeypatch.setattr(locks, "_STALE_SECONDS", 0.05)
    monkeypatch.setattr(manifests, "_check_present", sweep_afterwards)
    with pytest.raises(OSError, match="took over"):
        checkpoint.save()
    assert checkpoint.restore() == 1
