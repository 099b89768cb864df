"""Files and checkpoints that the workers of a mesh read and write together."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import farhand as fh
from farhand._files import jobs
from farhand_core.files import layouts
from tests.sharding.support import any_mesh, anyhow, check, traffic
from tests.support import W0, W1

SHAPES = [(), (0, 3), (1,), (13,), (7, 5), (2, 11), (3, 4, 5)]


@pytest.fixture
def mesh(session):
    return fh.Mesh(session.devices(), min_shard_bytes=0)


def sample(shape, rng, dtype=np.float64):
    return rng.integers(1000, size=shape).astype(dtype)


def bytes_read(session):
    return np.array([session.stats(device).file_bytes_read for device in session.devices()])


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sampled
def test_any_layout_saves_the_file_that_one_device_does(session, folder, seed):
    rng = np.random.default_rng(seed)
    mesh = any_mesh(session, rng)
    dtypes = [np.int16, np.float32, np.complex128]
    arrays = {str(shape): sample(shape, rng, rng.choice(dtypes)) for shape in SHAPES}
    tensors = {key: anyhow(mesh, array, rng) for key, array in arrays.items()}
    for suffix, key in [(".npz", None), (".safetensors", None), (".npy", str(SHAPES[-1]))]:
        fh.io.save(f"{folder.name}/mesh{suffix}", tensors[key] if key else tensors)
        fh.io.save(f"{folder.name}/one{suffix}", arrays[key] if key else arrays)
        assert (folder / f"mesh{suffix}").read_bytes() == (folder / f"one{suffix}").read_bytes()
    assert len(list(folder.iterdir())) == 6


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sampled
def test_any_mesh_loads_any_rows(session, folder, seed):
    rng = np.random.default_rng(seed)
    mesh = any_mesh(session, rng)
    arrays = {str(shape): sample(shape, rng) for shape in SHAPES[1:]}
    np.savez(folder / "c.npz", **arrays)
    np.savez_compressed(
        folder / "f.npz", **{k: np.asfortranarray(x, ">f8") for k, x in arrays.items()}
    )
    safetensors.numpy.save_file(arrays, folder / "x.safetensors")
    rows = [None, slice(1, None), slice(None, None, -2), slice(0, 0)][seed % 4]
    for path in folder.iterdir():
        for key, x in fh.io.load(f"{folder.name}/{path.name}", device=mesh, rows=rows).items():
            check(x, arrays[key][rows or slice(None)])


def test_any_region_of_any_layout_is_read(tmp_path):
    class Bytes(layouts.Source):
        def read_into(self, offset, target):
            target[:] = data[offset : offset + len(target)]

    rng = np.random.default_rng(0)
    for _ in range(300):
        array = sample(rng.integers(1, 5, size=rng.integers(4)), rng, np.int16)
        key = [
            slice(*rng.choice([None, None, 0, 1, -1], 2), rng.choice([1, 1, 1, 2, -1]))
            for _ in range(rng.integers(array.ndim + 1))
        ]
        data = array.tobytes(order := rng.choice(["C", "F"]))
        layout = layouts.Layout(fh.TensorSpec(array.shape, array.dtype), 0, order == "F")
        region = tuple(range(size)[part] for size, part in zip(array.shape, key, strict=False))
        assert_array_equal(layout.read(Bytes(), region, lambda _: None), array[tuple(key)])


def test_each_worker_reads_and_writes_only_its_own_part(session, mesh, folder):
    array = np.arange(300_000.0).reshape(3000, 100)
    np.save(folder / "x.npy", array)
    before = bytes_read(session)
    with traffic(session) as sent, mesh:
        fh.io.save(f"{folder.name}/y.npy", fh.io.load(f"{folder.name}/x.npy") + 1)
    assert_array_equal(np.load(folder / "y.npy"), array + 1)
    assert bytes_read(session) - before == pytest.approx([array.nbytes / 3] * 3, rel=0.01)
    assert not sent.bytes.any() and sent.to_client < 5000


def test_a_file_that_is_replaced_between_two_workers_reads_is_refused(mesh, folder, monkeypatch):
    np.save(folder / "x.npy", np.zeros(9))
    start = jobs.start

    def start_and_replace(op, *args):
        made = start(op, *args)
        if op.name == "load_file":
            made[0].wait()
            np.save(folder / "new.npy", np.ones(9))
            (folder / "new.npy").replace(folder / "x.npy")
        return made

    monkeypatch.setattr(jobs, "start", start_and_replace)
    with pytest.raises(OSError, match="changed while it was being read"):
        fh.io.load(f"{folder.name}/x.npy", device=mesh)


@pytest.mark.parametrize("name", ["x.npz", "x.safetensors"])
def test_a_worker_that_fails_leaves_the_old_file_and_nothing_else(cluster, mesh, folder, name):
    fh.io.save(path := f"{folder.name}/{name}", {"x": fh.ones(3, device=mesh)})
    (folder / name).chmod(0o640)
    old, worker = (folder / name).read_bytes(), psutil.Process(cluster.pid(W1))
    limits = worker.rlimit(psutil.RLIMIT_FSIZE)
    worker.rlimit(psutil.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            fh.io.save(path, {"x": fh.ones(9000, device=mesh)})
    finally:
        worker.rlimit(psutil.RLIMIT_FSIZE, limits)
    assert [each.read_bytes() for each in folder.iterdir()] == [old]
    fh.io.save(path, {"x": fh.ones(9000, device=mesh)})
    assert [each.stat().st_mode & 0o777 for each in folder.iterdir()] == [0o640]


def test_workers_that_share_no_storage_are_told_so(tmp_path):
    with contextlib.ExitStack() as stack:
        spec, token = {}, "a-token-that-both-clusters-share"
        for job in ("a", "b"):
            (tmp_path / job).mkdir()
            cluster = fh.LocalCluster({job: 1}, data_root=tmp_path / job, token=token)
            spec[job] = list(map(str, stack.enter_context(cluster).spec.tasks.values()))
        session = stack.enter_context(fh.connect(spec, token=token))
        stack.enter_context(fh.Mesh(session.devices(), min_shard_bytes=0))
        for name in ("x.npz", "x.safetensors"):
            with pytest.raises(FileNotFoundError, match="same storage as their --data-root"):
                fh.io.save(name, {"x": fh.ones(4)})
        assert not list(tmp_path.glob("*/*"))
        np.save(tmp_path / "a/x.npy", np.arange(4))
        with pytest.raises(FileNotFoundError, match="same files under their --data-root"):
            fh.io.load("x.npy")
        np.save(tmp_path / "b/x.npy", np.arange(5))
        with pytest.raises(OSError, match="different tensors"):
            fh.io.load("x.npy")
        np.save(tmp_path / "b/x.npy", np.arange(4))
        assert fh.io.load("x.npy").tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sampled
def test_a_checkpoint_restores_onto_any_layout_or_one_device(session, folder, seed):
    rng = np.random.default_rng(seed)
    arrays = [sample(shape, rng) for shape in SHAPES]

    def placed(arrays):
        mesh = any_mesh(session, rng)
        tensors = [anyhow(mesh, array, rng) for array in arrays]
        return [fh.Variable(x) if rng.random() < 0.5 else x for x in tensors]

    fh.Checkpoint(folder.name, placed(arrays)).save()
    zeros = [np.zeros(shape) for shape in SHAPES]
    fh.Checkpoint(folder.name, restored := placed(zeros)).restore()
    for x, array in zip(restored, arrays, strict=True):
        check(x, array)
    plain = [fh.Variable(x, device=[W0, "/job:localhost"][seed % 2]) for x in zeros]
    fh.Checkpoint(folder.name, plain).restore()
    np.testing.assert_equal(fh.fetch(plain), arrays)


def test_training_resumes_on_another_mesh_which_reads_only_its_bytes(session, mesh, folder):
    def start(mesh, seed):
        w, optimizer = fh.Variable(fh.zeros((3000, 100), device=mesh)), fh.optim.Adam(0.1)
        rng = fh.random.default_rng(seed)
        checkpoint = fh.Checkpoint(folder.name, {"w": w, "rng": rng}, optimizer=optimizer)
        return checkpoint, w, lambda: optimizer.apply(rng.normal(size=w.shape, device=mesh), w)

    checkpoint, w, step = start(mesh, 0)
    step()
    with traffic(session) as sent:
        checkpoint.save()
    (entry,) = json.loads((folder / "checkpoint.json").read_text())["checkpoints"]
    assert [part["offset"] for part in entry["variables"]["w"]] == [[0, 0], [1000, 0], [2000, 0]]
    assert not sent.bytes.any() and sent.to_client < 10_000
    step()

    checkpoint, resumed, step = start(fh.Mesh(session.devices()[:2]), 1)
    before = bytes_read(session)
    with traffic(session) as sent:
        checkpoint.restore()
    assert bytes_read(session) - before == pytest.approx([3.6e6, 3.6e6, 0], rel=0.1)
    assert not sent.bytes.any()
    step()
    assert_array_equal(resumed.numpy(), w.numpy())
    with pytest.raises(LookupError, match="no generator 'other'"):
        fh.Checkpoint(folder.name, {"w": w, "other": fh.random.default_rng()}).restore()


def test_a_released_checkpoint_is_checked_though_each_worker_reads_a_part(mesh, folder):
    shutil.copytree(Path(__file__).parent / "checkpoint_version_1", folder, dirs_exist_ok=True)
    w = fh.Variable(fh.zeros((2, 2), dtype=fh.float32, device=mesh))
    checkpoint = fh.Checkpoint(folder.name, {"layers": [w]})
    assert (checkpoint.restore(), w.tolist()) == (7, [[0.5, 1.5], [2.5, 3.5]])
    for path in folder.glob("*.safetensors"):
        path.write_bytes(path.read_bytes().replace(np.float32(3.5).tobytes(), bytes(4)))
    with pytest.raises(OSError, match="checksum"):
        checkpoint.restore()


def test_the_manifest_has_only_a_line_for_each_older_checkpoint(folder):
    variables = [fh.Variable(0) for _ in range(50)]
    checkpoint, sizes = fh.Checkpoint(folder, variables, keep=6), []
    for step in range(1, 9):
        variables[-1].assign(step)
        checkpoint.save()
        sizes.append((folder / "checkpoint.json").stat().st_size)
    assert sizes[-1] - sizes[2] < 3 * 400 < sizes[0]
    assert len(list(folder.iterdir())) == 1 + 6 + 3
    assert [(checkpoint.restore(step), int(variables[-1])) for step in (3, 8)] == [(3, 3), (8, 8)]
    for _ in range(3):
        fh.Checkpoint(folder, {"other": fh.Variable(0)}).save()
    assert checkpoint.restore() == 8
