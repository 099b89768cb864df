"""Functions that a client sends, and the workers that refuse them."""

import base64
import pickle
import subprocess
import sys

import numpy as np
import pytest
from scipy import ndimage

import farhand as fh
from farhand_core.graphs import checks, ir
from farhand_core.ops import blocks
from farhand_core.specs import TensorSpec
from tests.files.test_rows import busy
from tests.sharding.support import anyhow, check


@pytest.fixture(scope="module")
def trusting(tmp_path_factory):
    root = tmp_path_factory.getbasetemp()
    with fh.LocalCluster(
        3, allow_code=True, threads=1, auto_restart=False, data_root=root
    ) as cluster:
        yield cluster


@pytest.fixture
def devices(trusting):
    with fh.connect(trusting) as session:
        yield session.devices()


def test_any_layout_gives_what_one_call_does(devices):
    rng, mesh = np.random.default_rng(0), fh.Mesh(devices, min_shard_bytes=0)
    for _ in range(25):
        rows, reach = rng.integers(1, 12), int(rng.integers(0, 5))
        image, weights = rng.normal(size=(rows, 5)), rng.normal(size=rows)

        def f(x, w, size=2 * reach + 1):
            return ndimage.maximum_filter(x * w[:, None], size)

        operands = anyhow(mesh, image, rng), anyhow(mesh, weights, rng)
        check(fh.map_blocks(f, *operands, overlap=reach), f(image, weights))


def test_each_block_has_its_rows_and_its_neighbours_edges(devices):
    x = fh.zeros((30, 2), device=fh.Mesh(devices, min_shard_bytes=0))
    sizes = fh.map_blocks(lambda x: np.full(len(x), len(x)), x, overlap=2, dtype=int, shape=30)
    assert sizes.numpy().tolist() == [12] * 10 + [14] * 10 + [12] * 10
    for device in devices[0], "/job:localhost":
        assert fh.map_blocks(np.sort, fh.asarray([2, 1], device=device)).numpy().tolist() == [1, 2]


def test_rows_are_not_read_ahead_of_a_function_that_writes_their_file(trusting, devices, tmp_path):
    file, path, device = str(tmp_path / "x.npy"), f"{tmp_path.name}/x.npy", devices[0]
    np.save(file, np.zeros(3))
    fh.io.load(path, rows=[0], device=device).numpy()
    with busy(trusting, [device]):
        fh.map_blocks(lambda x: np.save(file, x) or x, fh.ones(3, device=device))
        rows = fh.io.load(path, rows=[2], device=device)
        with pytest.raises(TimeoutError):
            rows.numpy(timeout=0.1)
    assert rows.tolist() == [1]
    with busy(trusting, [device]):  # and they are again once it has run
        assert fh.io.load(path, rows=[1], device=device).tolist() == [1]


def test_a_failure_shows_the_workers_traceback(devices):
    def inner(x):
        return {}["absent"]

    x = fh.ones(4, device=devices[0])
    with pytest.raises(fh.errors.InternalError, match=r"(?s)On the worker.*in inner.*'absent'"):
        fh.map_blocks(lambda x: inner(x), x).numpy()
    for f, message in [
        (lambda x: sys.exit(3), "SystemExit"),
        (lambda x: x[1:], "keep the rows"),
        (lambda x: x * 1j, "dtype='complex128'"),
        (lambda x: x.sort(), "read-only"),
        (lambda x: None, "return an array"),
        (lambda y: y + x, "refers to a tensor"),
    ]:
        with pytest.raises(fh.errors.FarhandError, match=message):
            fh.map_blocks(f, x).numpy()
    assert x.sum().item() == 4


def test_a_worker_unpickles_nothing_unless_allowed(session, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    attrs = {"python": blocks.PYTHON, "shape": (2,), "dtype": fh.float64, "skip": 0, "overlap": 0}
    attrs["code"] = base64.b64encode(pickle.dumps(Touch())).decode()
    for device in session.devices()[0], "/job:localhost":
        with pytest.raises(fh.errors.FailedPreconditionError, match="--allow-code"):
            fh.apply_op("map_blocks", fh.ones(2, device=device), **attrs).numpy()
    assert not (tmp_path / "ran").exists()


def test_no_function_holds_code(tmp_path):
    x = fh.ones(2, device="/job:localhost")
    with pytest.raises(fh.errors.UnsupportedError, match="holds no code"):
        fh.function(lambda x: fh.map_blocks(abs, x))(x)
    attrs = {"code": "", "python": "", "shape": (2,), "dtype": fh.float64, "skip": 0, "overlap": 0}
    given, made = (ir.Value(name, TensorSpec((2,), fh.float64)) for name in "xy")
    node = ir.Node(op="map_blocks", inputs=[given], attrs=attrs, results=[made])
    graph = ir.Graph(name="f", parameters=[given], nodes=[node], outputs=[made])
    with pytest.raises(ValueError, match="can't hold code"):
        checks.check(graph)


def test_code_needs_a_token():
    command = [sys.executable, "-P", "-m", "farhand", "worker", "--allow-code", "--no-auth"]
    done = subprocess.run([*command, "--listen", "127.0.0.1:0"], capture_output=True, timeout=60)
    assert done.returncode
    assert b"can't be combined with --no-auth" in done.stderr
