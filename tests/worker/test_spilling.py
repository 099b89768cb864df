"""A worker holds more than fits in its memory, and every way to use a value still works."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import farhand as fh
from farhand_server.hardware.disk import Disk
from tests.support import W0, W1, wait_until

MIB = 1 << 20
X = np.random.default_rng(0).random((512, 600))


@pytest.fixture(scope="module")
def forced_cluster(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    with fh.LocalCluster(2, plugins=["tests.force_spilling"], data_root=root) as cluster:
        yield cluster


@pytest.fixture
def spill(forced_cluster):
    """A function that has both workers spill all that they hold."""

    def spill():
        for task in (W0, W1):
            fh.ones(MIB, device=task).handle.wait()
        assert session.stats(W0).spilled_bytes > X.nbytes - 10_000

    with fh.connect(forced_cluster) as session, fh.device(W0):
        yield spill


def test_views_and_writes_in_place(spill):
    x, expected = fh.asarray(X), X.copy()
    row, column = x[3], x[:, 5]
    for target in (x, expected):
        for step in range(3):
            target[step, 4:9] = -step
            spill()
            target[100:] *= 2
            target += 1
    spill()
    assert float(row.sum()) == expected[3].sum()
    assert_array_equal(column.numpy(), expected[:, 5])
    assert_array_equal(x.numpy(), expected)


def test_fetches_copies_saves_and_collectives(spill):
    x, y = fh.asarray(X), fh.asarray(2 * X, device=W1)
    for view in (lambda x: x, lambda x: x.T, lambda x: x[::-2, 7:], lambda x: x[9, :4]):
        spill()
        assert_array_equal(view(x).numpy(), view(X))
        spill()
        assert_array_equal(view(x).to_device(W1).numpy(), view(X))
    spill()
    fh.io.save("x.npy", x)
    loaded = fh.io.load("x.npy")
    spill()
    assert_array_equal(loaded.numpy(), X)
    with fh.device(None):
        totals = fh.collectives.all_reduce([x, y])
    spill()
    for total in totals:
        assert_array_equal(total.numpy(), X + 2 * X)


def test_variables_and_their_snapshots(spill):
    v = fh.Variable(X)
    before = v * 1
    optimizer = fh.optim.SGD(0.5)
    for _ in range(2):
        spill()
        v.assign_add(before)
        spill()
        optimizer.apply_gradients([(before, v)])
    assert_allclose(v.numpy(), 2 * X)
    assert_array_equal(before.numpy(), X)


def test_a_failed_update_gives_back_the_last_good_value(spill):
    x = fh.asarray(X)
    x[fh.asarray([1, 9999])] = 0
    spill()
    with pytest.raises(IndexError):
        x.numpy()
    assert_array_equal(x.numpy(), X)


def test_a_traced_function_spills_its_intermediates(spill):
    def f(x, xp):
        parts = [xp.cumsum(x + i, axis=0) for i in range(4)]
        return sum(xp.sort(part, axis=1) for part in reversed(parts))

    assert_allclose(fh.function(lambda x: f(x, fh))(fh.asarray(X)).numpy(), f(X, np))


def status(cluster, field):
    text = Path(f"/proc/{cluster.pid(W0)}/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", text)[1])


def test_four_times_the_limit_is_passed_over_three_times():
    limit, size = 64 * MIB, 8 * MIB // 8
    with fh.LocalCluster(1, memory_limit=limit) as cluster, fh.connect(cluster) as session:
        tensors = [fh.full(size, float(i), device=W0) for i in range(32)]
        assert [float(x.sum()) for x in tensors] == [i * size for i in range(32)]
        for x in tensors:
            x += 1
        tensors = [tensors.pop(0) * 2 for _ in range(32)]
        for i, array in enumerate(fh.fetch(tensors)):
            assert (array == 2 * i + 2).all()
        figures = session.stats(W0)
        assert figures.live_bytes <= figures.peak_bytes <= limit
        assert figures.spilled_bytes >= 3 * limit
        assert status(cluster, "VmHWM") <= 1.25 * limit + 100e6
        del tensors, x
        wait_until(lambda: not session.stats(W0).spilled_bytes)
        assert "(deleted)" not in Path(f"/proc/{cluster.pid(W0)}/maps").read_text()


def test_the_spill_limit_fails_the_new_op_and_loses_nothing(monkeypatch):
    monkeypatch.setenv("FARHAND_SPILL_LIMIT", "16MiB")
    folder = Disk().folder
    with fh.LocalCluster(1, memory_limit="18MiB", spill_dir=folder) as cluster, fh.connect(cluster):
        tensors = [fh.full(4 * MIB, i, dtype=fh.uint8, device=W0) for i in range(9)]
        with pytest.raises(MemoryError, match=r"--spill-limit is 16\.0 MiB"):
            tensors.pop().numpy()
        assert f"{folder}/" in Path(f"/proc/{cluster.pid(W0)}/maps").read_text()
        for i, x in enumerate(tensors):
            assert int(x.max()) == i
            assert (x.numpy() == i).all()


@pytest.mark.parametrize("spill_limit", [0, None])
def test_remembered_copies_give_way(spill_limit):
    settings = {"memory_limit": "100MiB", "spill_limit": spill_limit}
    with fh.LocalCluster(1, **settings) as cluster, fh.connect(cluster) as session:
        batches = [fh.asarray(np.full(15 * MIB, i, np.uint8)) for i in range(10)]
        scale = fh.asarray(np.ones(1000, np.uint8))
        with fh.device(W0):
            fh.max(scale)
            (copy,) = scale.handle._copies.values()
            assert [int(fh.max(batch)) for batch in batches] == list(range(10))
            assert int(fh.ones(95 * MIB, dtype=fh.uint8).max()) == 1
            if spill_limit == 0:  # even the copy that was used last
                _ballast = fh.ones(80 * MIB, dtype=fh.uint8)
                assert int(fh.max(batches[1])) + int(fh.ones(8 * MIB, dtype=fh.uint8).max()) == 2
        assert list(scale.handle._copies.values()) == [copy]
        assert session.stats(W0).spilled_bytes == 0


def test_ops_and_files_take_more_than_fits_at_once(tmp_path):
    size = 2 * MIB // 8
    settings = {"memory_limit": "9MiB", "data_root": tmp_path}
    with fh.LocalCluster(1, **settings) as cluster, fh.connect(cluster), fh.device(W0):
        tensors = {str(i): fh.full(size, float(i)) for i in range(8)}
        x, y = fh.full(3 * size, 2.0), fh.full(3 * size, 3.0)
        assert ((x * y).numpy() == 6).all()
        fh.io.save("all.safetensors", tensors)
        for key, x in fh.io.load("all.safetensors").items():
            assert (x.numpy() == int(key)).all()

        variables = {key: fh.Variable(x) for key, x in tensors.items()}
        checkpoint = fh.Checkpoint("run", variables)
        checkpoint.save(1)
        fh.optim.SGD(1.0).apply_gradients([(tensors["1"], v) for v in variables.values()])
        assert float(variables["7"][5]) == 6
        checkpoint.restore()
        for key, v in variables.items():
            assert (v.numpy() == int(key)).all()
