"""Values go to files and come back with their bytes, their strides and what they share."""

import os
import time

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from farhand_core import dtypes
from farhand_core.memory.blocks import owns_memory
from farhand_core.names import LOCAL_TASK
from farhand_server.hardware import disk
from farhand_server.hardware.devices import Device
from farhand_server.hardware.disk import Disk
from farhand_server.hardware.memory import Memory
from farhand_server.recovery import vault
from farhand_server.recovery.snapshots import Entry, Snapshots
from tests.support import wait_until

VIEWS = [
    lambda x, rng: x.transpose(rng.permutation(x.ndim)),
    lambda x, rng: x[
        (*(slice(rng.integers(2), None, rng.choice([1, 2, -1])) for _ in x.shape), ...)
    ],
    lambda x, rng: np.broadcast_to(x, (2, *x.shape)),
    lambda x, rng: x.real,
    lambda x, rng: x[0, ...] if x.ndim and len(x) else x,
    lambda x, rng: sliding_window_view(x, 1 + (len(x) > 1), axis=0) if x.ndim and len(x) else x,
    lambda x, rng: x.copy(order="K"),
    lambda x, rng: np.frombuffer(x.tobytes(), x.dtype),
    lambda x, rng: np.frombuffer(x.tobytes(), "V1").copy().view(x.dtype),
]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return vault.Vault(Disk(str(tmp_path_factory.mktemp("disk"))), 1)


@pytest.fixture
def snapshots(store):
    return Snapshots(store, [Device(LOCAL_TASK.device(), Memory(1 << 30))])


def entries(values):
    return [Entry([id], array) for id, array in values.items()]


def test_any_layout_comes_back(snapshots):
    dtypes.load_bfloat16()
    for seed in range(150):
        rng = np.random.default_rng(seed)
        dtype = [bool, np.int16, ml_dtypes.bfloat16, np.float64, np.complex64][seed % 5]
        arrays = [np.array(rng.integers(9, size=rng.integers(5, size=rng.integers(4))), dtype)]
        for _ in range(6):
            source = arrays[rng.integers(len(arrays))]
            arrays.append(VIEWS[rng.integers(len(VIEWS))](source, rng))
        arrays = arrays[rng.integers(2) :]
        image = snapshots.save(entries(dict(enumerate(arrays))))
        found = [entry.array for entry in snapshots.load(image, image.snapshot.values)]
        for before, after in zip(arrays, found, strict=True):
            assert (before.dtype, before.shape) == (after.dtype, after.shape), seed
            assert before.tobytes() == after.tobytes(), seed
            assert before.size < 2 or before.strides == after.strides, seed
            assert owns_memory(after) or after.base is None or owns_memory(after.base), seed
            if before.base is arrays[0] and owns_memory(arrays[0]) and before.size:
                assert after.base is found[0], seed


def test_a_large_buffer_is_written_again_only_if_it_may_have_changed(snapshots):
    constant, updated = np.zeros(1 << 18), np.zeros(1 << 18)
    first = snapshots.save(entries({1: constant, 2: updated}), is_cut=True)
    updated += 1  # as tensor 4, whose operand has yet to be released
    values = entries({1: constant, 2: updated, 3: constant[5:], 4: updated.reshape(2, -1)})
    assert updated.nbytes <= snapshots.cost(values) < 1.1 * updated.nbytes
    second = snapshots.save(values, is_cut=True)
    assert len(first.parts.keys() & second.parts.keys()) == 1
    assert list(snapshots.load(second, second.snapshot.values))[-1].array.all()


def test_a_copy_that_would_not_fit_is_not_begun(snapshots, monkeypatch):
    monkeypatch.setattr(disk, "has_room", lambda folder, nbytes, margins: nbytes < 3 << 20)
    with pytest.raises(OSError, match="nearly full"):
        snapshots.save(entries({1: np.zeros(1 << 18), 2: np.zeros(1 << 18)}))


def test_the_files_of_dead_processes_go_after_a_while_or_with_their_cluster(tmp_path):
    alive, last = (vault.Vault(Disk(str(tmp_path)), number) for number in (1, 2))
    alive.look_after("ours")
    part = alive.write([b"mine"])
    (badge,) = part.path.parent.glob("cluster.*")
    old, killed, foreign = folders = [part.path.parents[1] / name for name in "345"]
    for folder in folders:
        folder.mkdir()
        (folder / (badge.name if folder is killed else "cluster.other")).touch()
    for folder in (old, part.path.parent):
        os.utime(folder, (0, time.time() - 3600))
    last.look_after("ours")
    wait_until(lambda: not old.exists())
    assert killed.exists()
    last.seal(is_needed=False)
    assert not killed.exists() and foreign.exists() and part.read().tobytes() == b"mine"
    alive.seal(is_needed=False)


def test_a_worker_with_no_disk_can_start_and_stop(monkeypatch):
    monkeypatch.setattr(disk, "usual_folder", lambda: None)
    store = vault.Vault(Disk(), 1)
    assert not list(store.take_notes("*"))
    store.seal(is_needed=False)
