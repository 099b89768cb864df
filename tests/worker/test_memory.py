"""A worker counts its tensors, frees them, and refuses to pass its limit."""

import concurrent.futures
from types import SimpleNamespace

import numpy as np
import pytest

import farhand as fh
from farhand_core.memory.sizes import parse_size
from farhand_core.names import TaskName
from farhand_server.hardware import cards, devices, memory
from farhand_server.hardware.machine import cgroup_limits
from tests.support import W0, W1, wait_until

MIB = 1 << 20


@pytest.fixture(scope="module")
def small_cluster():
    with fh.LocalCluster(2, memory_limit="64MiB", spill_limit=0) as cluster:
        yield cluster


@pytest.fixture
def small(small_cluster):
    with fh.connect(small_cluster) as session:
        wait_until(lambda: not any(session.stats(task).live_bytes for task in (W0, W1)))
        yield session


def mebibytes(count, task=W0):
    return fh.ones(count * MIB, dtype=fh.uint8, device=task)


@pytest.fixture
def full():
    """Gives a memory with no room left, and the list that holds what fills it."""
    counted = memory.Memory(MIB)
    return counted, [counted.track(np.ones(MIB, np.uint8))]


def test_room_is_not_refused_if_a_send_ends_just_after_it_was_sought(full, monkeypatch):
    counted, held = full
    monkeypatch.setattr(memory.this_thread, "make_way", held.clear)  # and finds nothing to wait for
    with counted.reserved(MIB):
        assert counted.used == MIB


def test_room_is_not_refused_while_a_transfer_has_yet_to_let_go(full, monkeypatch):
    counted, held = full
    clock = SimpleNamespace(monotonic=lambda: 0.0, sleep=lambda seconds: held.clear())
    monkeypatch.setattr(memory, "time", clock)
    with pytest.raises(MemoryError), counted.reserved(MIB):
        pass
    with counted.in_passing(), counted.reserved(MIB):
        assert counted.used == MIB


def test_past_the_limit_every_way_in_fails_and_the_worker_lives(small):
    kept = mebibytes(40)
    attempts = [
        lambda: kept + 1,
        lambda: fh.zeros(1 << 50, device=W0),
        lambda: fh.asarray(np.ones(40 * MIB, np.uint8), device=W0),
        lambda: mebibytes(40, W1).to_device(W0),
        lambda: fh.nonzero(kept[: 8 * MIB])[0],
        lambda: fh.reshape(fh.broadcast_to(kept, (1 << 20, 40 * MIB)), (-1,)),
    ]
    for attempt in attempts:
        with pytest.raises(MemoryError, match=r"40.0 MiB of 64.0 MiB.*--memory-limit"):
            attempt().handle.wait()
    assert int(kept[-1]) == 1
    assert small.stats(W0).live_bytes == 40 * MIB


def test_a_read_that_this_process_has_no_room_for_names_the_cause(session):
    shape = (1 << 28, 1 << 28)
    with pytest.raises(MemoryError, match=r"(?s)memory limit.*in full on"):
        fh.ones(shape, device=W0).numpy()
    with pytest.raises(fh.errors.OutOfMemoryError, match="this process has no room"):
        fh.broadcast_to(fh.ones(1, device=W0), shape).numpy()


def test_many_small_tensors_meet_the_limit_too(small):
    tensors = [fh.ones(4096, device=W0) for _ in range(2100)]
    with pytest.raises(MemoryError):
        small.sync()
    assert small.stats(W0).live_bytes == 64 * MIB
    assert tensors[0].numpy().sum() == 4096


def test_views_count_their_buffer_once(small):
    x = mebibytes(48)
    views = [x[1:], fh.reshape(x, (48, -1)).T, fh.broadcast_to(x, (9, 48 * MIB))]
    small.sync()
    assert small.stats(W0).live_bytes == 48 * MIB
    del x
    assert small.stats(W0).live_bytes == 48 * MIB
    views.clear()
    assert small.stats(W0).live_bytes == 0


def test_releases_take_effect_in_order(small):
    x = mebibytes(24)
    for _ in range(20):
        x = x + 1
    for _ in range(3):
        y = fh.asarray(np.ones(30 * MIB, np.uint8), device=W0)
        del y
    assert int(x[0]) == 21


def test_a_temporary_is_reused_and_a_named_tensor_is_not(small):
    x = fh.full(1 << 20, -np.inf, device=W0)
    doubled = x * 2
    roots = [(x * 2) ** 0.5, doubled**0.5]
    assert [float(t[-1]) for t in (x, doubled, *roots)] == [-np.inf, -np.inf, np.inf, np.inf]


def test_a_release_goes_alone_and_closing_frees_the_rest(small, small_cluster):
    with fh.connect(small_cluster):
        dropped, kept = mebibytes(2), mebibytes(1)
        kept.handle.wait()
        del dropped
        wait_until(lambda: small.stats(W0).live_bytes == MIB)
    wait_until(lambda: small.stats(W0).live_bytes == 0)


def test_more_signatures_than_the_client_caches(small):
    x = fh.arange(5000, device=W0)
    assert fh.fetch([x[:n].sum() for n in range(5000)]) == [n * (n - 1) // 2 for n in range(5000)]


def test_threads_share_a_session_and_a_tensor(session):
    shared = fh.zeros(8, dtype=fh.int64, device=W0)

    def work(index):
        x = fh.zeros((), dtype=fh.int64, device=(W0, W1)[index % 2])
        for step in range(600):
            x = x + index
            shared[index] += 1
            if step % 50 == 0:
                x = x.to_device((W0, W1)[(step // 50 + index) % 2])
        return int(x)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [600 * index for index in range(8)]
    assert shared.tolist() == [600] * 8


@pytest.mark.parametrize(
    ("text", "nbytes"), [(5, 5), (2e9, 2 * 10**9), ("1.5 KiB", 1536), ("4gb", 4 * 10**9)]
)
def test_sizes(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize("text", ["", "lots", "-1", "0", "1,5GB", float("nan"), True])
def test_bad_sizes(text):
    with pytest.raises(ValueError, match="512MiB"):
        parse_size(text)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/pod/box", {"pod/memory.max": "1000", "pod/box/memory.max": "max"}),
        ("4:cpu,memory:/outside/view", {"memory/memory.limit_in_bytes": "1000"}),
    ],
)
def test_the_cgroup_limit_is_found(tmp_path, line, files):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": line, **contents}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cgroup_limits(tmp_path)) == [1000]


def test_exchanging_rows_between_workers_writes_in_place(small):
    """There is no room to copy either tensor, though a row of each is always on its way."""
    upper, lower = (mebibytes(40, task).reshape(-1, 1024) for task in (W0, W1))
    lower[1] = 2
    for _ in range(200):
        upper[-1] = lower[1]
        lower[0] = upper[-1]
    assert (int(upper[-1, 0]), int(lower[0, 0])) == (2, 2)


def test_a_full_device_names_the_setting_that_limits_it(monkeypatch):
    monkeypatch.setattr(cards, "discover", lambda: [(np, MIB)])
    cpu, card = devices.discover(TaskName.parse(W0), MIB)
    too_much = np.empty(2 * MIB, np.uint8)
    with pytest.raises(fh.errors.OutOfMemoryError, match="raise --memory-limit"):
        cpu.memory.track(too_much)
    with pytest.raises(fh.errors.OutOfMemoryError, match="CUPY_GPU_MEMORY_LIMIT") as caught:
        card.memory.track(too_much)
    assert "--memory-limit" not in str(caught.value)
