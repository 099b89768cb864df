"""`io.load` at an array of rows."""

import contextlib

import numpy as np
import pytest

import farhand as fh
from farhand._files import jobs


@pytest.mark.parametrize("suffix", [".npy", ".safetensors"])
def test_rows_come_in_the_order_given(place, folder, suffix):
    rng, path = np.random.default_rng(0), f"{folder.name}/x{suffix}"
    x = rng.normal(size=(3000, 5, 8))
    fh.io.save(path, x if suffix == ".npy" else {"x": x}, device=place)
    for rows in (rng.integers(-3000, 3000, 40), [7], [], np.uint8([5, 5, 4])):
        for given in (rows, fh.asarray(np.array(rows, int), device=place)):
            found = fh.io.load(path, rows=given, device=place)
            found = found if suffix == ".npy" else found["x"]
            assert found.device is place
            np.testing.assert_array_equal(found.numpy(), x[np.array(rows, int)], strict=True)


def test_only_the_first_load_waits(place, folder, monkeypatch):
    path = f"{folder.name}/x.npy"
    np.save(path, np.arange(10))
    fh.io.load(path, rows=[0], device=place)
    with monkeypatch.context() as patch:
        for kind in {type(host) for host in place._hosts()}:
            patch.setattr(kind, "_download", None)
        patch.setattr(jobs, "run", None)
        batches = [fh.io.load(path, rows=[n, 9], device=place) for n in range(3)]
    assert [x.tolist() for x in batches] == [[0, 9], [1, 9], [2, 9]]


def test_a_file_that_changes_is_never_misread(session, place, folder):
    path = f"{folder.name}/x.npy"
    np.save(path, np.arange(3))
    with pytest.raises(IndexError, match="row 4 is out of bounds for 3 rows"):
        fh.io.load(path, rows=[4], device=place).numpy()
    session.sync()  # a read doesn't wait for the workers that have only a copy of its values
    np.save(path, np.arange(6))
    assert fh.io.load(path, rows=[4], device=place).tolist() == [4]
    session.sync()
    np.save(path, np.ones((6, 2)))
    with pytest.raises(fh.errors.FileError, match="it has changed"):
        fh.io.load(path, rows=[4], device=place).numpy()
    assert fh.io.load(path, rows=[4], device=place).tolist() == [[1, 1]]


@pytest.mark.parametrize("rows", [3, [0.5], [True], "ab"])
def test_rows_are_integers(rows):
    with pytest.raises(TypeError, match="a slice or an array of integers"):
        fh.io.load("x.npy", rows=rows)


@contextlib.contextmanager
def busy(cluster, devices):
    """Keeps the queues of some devices from moving, until another session lets them."""

    def spin(flag):
        fh.function(lambda: fh.while_loop(lambda n: flag > 0, lambda n: (n + 1,), (0,)))()

    with fh.connect(cluster):
        flags = [fh.Variable(1, shared_name="busy", device=str(x)) for x in devices]
        try:
            for device in devices:
                with fh.device(device):
                    spin(fh.Variable(1, shared_name="busy"))
            yield
        finally:
            for flag in flags:
                flag.assign(0).numpy()
    for device in devices:
        fh.zeros((), device=device).numpy()
        fh.Variable(0, shared_name="busy", device=device).delete()


@pytest.mark.parametrize("width", [2, 40_000])
def test_rows_are_read_while_earlier_work_still_runs(cluster, place, folder, width):
    path, x = f"{folder.name}/x.npy", np.arange(8.0 * width).reshape(8, width)
    np.save(path, x)
    fh.io.load(path, rows=[0], device=place).numpy()
    with busy(cluster, place._hosts()):
        batches = [fh.io.load(path, rows=[n, 7, 5, -2], device=place) for n in range(3)]
        for n, batch in enumerate(batches):
            np.testing.assert_array_equal(batch.numpy(), x[[n, 7, 5, -2]])
        np.save(path, -x)
    for n, batch in enumerate(batches):  # later ops get those rows, and don't read them again
        np.testing.assert_array_equal((batch + 1).numpy(), x[[n, 7, 5, -2]] + 1)
