"""A replay loads files again, though they may have changed since."""

import numpy as np
import pytest

import farhand as fh
from farhand.errors import WorkerLostError

pytestmark = pytest.mark.usefixtures("replayed")

NUMBERS = np.arange(8000.0).reshape(200, 40)

LOADS = {
    "x.npy": lambda: fh.io.load("x.npy"),
    "rows.npy": lambda: fh.io.load("rows.npy", rows=np.arange(200)),
    "x.safetensors": lambda: fh.io.load("x.safetensors")["x"],
    "x.zarr": lambda: fh.io.load("x.zarr"),
    "x.nc": lambda: fh.io.open_dataset("x.nc")["x"].data,
}


def save_all(values, **options):
    for path in LOADS:
        fh.io.save(path, values if path.endswith((".npy", ".zarr")) else {"x": values}, **options)


@pytest.fixture
def mesh(pair, session, monkeypatch):
    pytest.importorskip("xarray")
    monkeypatch.chdir(pair.root)
    save_all(NUMBERS)
    return fh.Mesh(session.devices(), min_shard_bytes=0)


@pytest.mark.slow
def test_a_change_by_another_program_is_noticed(pair, session, mesh, monkeypatch):
    with mesh:
        loaded = [load() + 1 for load in LOADS.values()]
    session.sync()
    monkeypatch.setattr("farhand._files.sources.release", lambda path: None)
    save_all(-NUMBERS)
    pair.workers[1].kill()
    for x in loaded:
        with pytest.raises(WorkerLostError, match="has changed"):
            x.numpy()


def test_a_program_can_save_over_what_it_has_loaded(pair, session, mesh):
    for path, load in LOADS.items():
        with mesh:
            x = load() + 1
        fh.io.save(path, x if path.endswith((".npy", ".zarr")) else {"x": x})
        assert not any(link.log.sources for link in session._links())
    with mesh:
        state = {"x": fh.Variable(x)}
    checkpoint = fh.Checkpoint("run", state, keep=1)
    checkpoint.save()
    checkpoint.restore()
    state["x"].assign_add(x)
    checkpoint.save()
    pair.workers[1].kill()
    np.testing.assert_array_equal(state["x"].numpy(), 2 * NUMBERS + 2)
