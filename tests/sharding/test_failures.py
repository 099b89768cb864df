"""An error on any shard is the tensor's, and a write happens on all shards or none."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import farhand as fh
from farhand.errors import CancelledError, WorkerLostError
from tests.faults.rig import HOUR
from tests.sharding.plugin import picky
from tests.sharding.support import check, traffic
from tests.support import wait_until


@pytest.fixture(params=[30, 60_000], ids=["small", "overwritten"])
def numbers(request):
    return np.arange(float(request.param))


def test_an_error_on_one_shard_has_the_users_line_and_is_told_once(mesh):
    mesh._crew.tile_bytes = 16
    bad = picky(fh.asarray(np.arange(40) % 20, device=mesh))
    for result in (bad, fh.sum(bad), bad[1:] - bad[:-1]):
        with pytest.raises(ValueError, match=r"(?s)unlucky.*test_failures\.py:\d+"):
            result.numpy()


@pytest.mark.parametrize("key", [np.s_[:5], 20, np.s_[-3:], np.s_[:0], [0, 1], np.s_[20::-9]])
def test_the_sound_shards_of_a_failed_tensor_give_no_values(mesh, key):
    bad = picky(mesh.shard(np.arange(12, 42), "all")[::-1])
    for read in (lambda: bad[key].numpy(), lambda: (bad[key] + 1).sum().item()):
        with pytest.raises(ValueError, match="unlucky"):
            read()


def test_an_op_that_met_an_arrival_behind_a_large_op_still_sees_failures(session, gate):
    here, there = session.devices()[:2]
    x, large = fh.arange(5.0, device=here), fh.ones(100_000, device=here)
    late = gate(fh.ones(1, device=there)).to_device(here)
    gate.wait_until_reached()
    doubled, places = large * 2, fh.searchsorted(x, late)
    gate.open()
    assert places.tolist() == [1] and doubled[0] == 2
    with pytest.raises(ValueError, match="unlucky"):
        fh.searchsorted(x, picky(fh.full(1, 13.0, device=here))).numpy()


def test_workers_compare_notes_once_for_all_the_slices_of_a_tensor(session, mesh):
    x = mesh.shard(np.arange(30), "all")
    assert x[0] == 0
    with traffic(session) as sent:
        assert [x[i].item() for i in range(30)] == list(range(30))
    assert not sent.messages.any()


@pytest.mark.parametrize("view", [lambda x: x[-1], lambda x: x[0], lambda x: x.reshape(5, 6)])
def test_a_view_works_again_once_a_failed_write_has_been_told(mesh, view):
    original = np.arange(30).reshape(6, 5)
    x = mesh.shard(original, "all")
    x[0] = picky(mesh.shard(13))
    part = view(x)
    with pytest.raises(ValueError, match="unlucky"):
        part.numpy()
    check(part, view(original))


@pytest.mark.parametrize("names", [("all",), (None, "all")])
def test_an_update_at_a_bad_tensor_index_is_one_error(mesh, names):
    x = mesh.shard(np.ones((3, 3)), *names)
    with pytest.raises(IndexError):
        x[mesh.shard(9)][0] += 5
        x.numpy()
    check(x, np.ones((3, 3)))


@pytest.mark.parametrize("kind", [fh.asarray, fh.Variable])
@pytest.mark.parametrize(
    "write",
    [
        lambda x, bad: x.__iadd__(bad),
        lambda x, bad: x.__setitem__(slice(1, None), bad[:-1]),
        lambda x, bad: x.__setitem__(slice(None, None, -1), bad),
    ],
)
def test_a_write_that_fails_on_one_shard_happens_on_none(mesh, numbers, kind, write):
    x = kind(mesh.shard(-numbers, "all"))
    write(x, picky(mesh.shard(numbers, "all")))
    with pytest.raises(ValueError, match=r"(?s)unlucky.*skipped"):
        x.numpy()
    check(x + 0, -numbers)
    x += 1
    check(x + 0, 1 - numbers)


@pytest.mark.parametrize("kind", [fh.asarray, fh.Variable])
@pytest.mark.parametrize("later", [[-1], [-1, 15, 0, -2], [np.s_[:0], -1], [np.s_[15:]]])
def test_later_writes_to_other_shards_are_skipped_too(mesh, numbers, kind, later):
    x = kind(mesh.shard(numbers, "all"))
    for _ in range(2):  # the second time with plans that are kept
        x[-3] = numbers[-3] = 7
        x[0] = picky(mesh.shard(13.0))
        for key in later:
            x[key] = -5
        with pytest.raises(ValueError, match="unlucky"):
            x.numpy()
        check(x + 0, numbers)


def test_in_synchronous_mode_a_failed_write_raises_once(_four_workers):
    with fh.connect(_four_workers, synchronous=True) as session:
        x = fh.Mesh(session.devices(), min_shard_bytes=0).shard(np.arange(8), "all")
        with pytest.raises(IndexError):
            x[np.array([0, 99])] = 3
        x[-1] = 0
        assert x.tolist() == [*range(7), 0]


def test_a_kernel_that_fails_on_one_shard_changes_none(mesh, numbers):
    x = mesh.shard(numbers.astype(int), "all")
    x **= mesh.shard(np.where(numbers == 29, -1, 2), "all")
    with pytest.raises(ValueError, match="negative"):
        x.numpy()
    check(x, numbers.astype(int))


def test_a_write_keeps_its_layout_and_needs_no_room_for_a_copy(session, mesh):
    x = mesh.shard(np.zeros((3000, 1000)), "all")
    ones, layout = fh.ones(1000, device=mesh), x.handle.layout
    peaks = [session.stats(device).peak_bytes for device in mesh.devices]
    with traffic(session) as sent:
        x[5] = 1
    assert not sent.messages.any()
    x[:, 7] = 2
    x += ones
    assert x.handle.layout == layout and x.sum() == 3_000_000 + 6000 + 999
    for device, peak in zip(mesh.devices, peaks, strict=True):
        assert session.stats(device).peak_bytes < peak + 1_000_000


@pytest.mark.parametrize("kind", [fh.asarray, fh.Variable])
@pytest.mark.parametrize("names", [(), ("all",)])
def test_a_cancel_that_finds_one_worker_behind_leaves_all_alike(session, mesh, gate, kind, names):
    x = kind(mesh.shard(np.zeros(6), *names))
    held = gate(fh.ones(1, device=mesh.devices[1]))
    gate.wait_until_reached()
    for _ in range(5):
        x += 1
    if not names:  # copies of a small tensor don't wait for each other
        session.stats(mesh.devices[0])
    session.cancel()
    gate.open()
    held.numpy()
    with contextlib.suppress(CancelledError):
        mesh.shard(x, "all").numpy()
    check(x + 0, np.full(6, 0.0 if names else 5.0))


@pytest.mark.final_losses
def test_an_error_does_not_disturb_a_deleted_variable(session, mesh):
    v = fh.Variable(mesh.shard(np.ones(3)))
    v.delete()
    with pytest.raises(ValueError, match="unlucky"):
        picky(mesh.shard(13)).numpy()
    assert mesh.shard(1) + 1 == 2
    session.sync()


def test_a_lost_worker_is_named_and_the_others_go_on(rig):
    workers = rig.start(3)
    session = rig.connect(recover=False, heartbeat_timeout=HOUR)
    devices = session.devices()
    with fh.Mesh(devices):
        x = fh.ones((1000, 1000))
        assert (x + x.T).sum() == 2e6
        workers[1].kill()
        x += x.T
        for result in (x, x.sum(), x[1:] - x[:-1]):
            with pytest.raises(WorkerLostError, match="task:1"):
                result.numpy()
    del x, result
    with fh.Mesh(devices[::2]):
        assert fh.ones((1000, 1000)).sum() == 1e6
    wait_until(lambda: not any(session.stats(device).live_bytes for device in devices[::2]))


def test_threads_that_exchange_at_once_get_their_own_values(mesh):
    def work(number):
        x = mesh.shard(np.full(9, number), "all")
        for _ in range(50):
            x += fh.roll(x, 1) - fh.max(x) + 1
        return x.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[number + 50] * 9 for number in range(4)]
