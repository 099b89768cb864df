"""An update that one worker has no memory for changes no shard."""

import numpy as np
import pytest

import farhand as fh
from farhand_server.hardware.memory import overdrawing
from farhand_server.hardware.rations import RationedMemory
from tests.faults.rig import Rig

MIB = 1 << 20
LIMIT = 48 * MIB
SHARD = 4 * MIB


@pytest.fixture(scope="module")
def _daemons():
    with Rig() as rig:
        rig.start(2, memory_limit=LIMIT, spill_limit=0)
        yield rig


@pytest.fixture
def mesh(_daemons):
    with _daemons.borrowed() as rig:
        yield fh.Mesh(rig.connect_when_empty().devices(), min_shard_bytes=0)


def leaving(nbytes, device):
    """Returns a tensor that takes all of a worker's memory but for about `nbytes`."""
    session = device._owner
    session.sync()
    used = session.stats(device).live_bytes
    ballast = fh.ones(LIMIT - used - nbytes, dtype=fh.uint8, device=device)
    session.sync()
    return ballast


@pytest.mark.parametrize("wrap", [lambda f: f, fh.function], ids=["eager", "traced"])
@pytest.mark.parametrize(
    ("make", "shards"),  # no room for the state, and room for either that or the temporaries
    [(fh.optim.Adam, 0.5), (fh.optim.Adam, 4.5), (lambda rate: fh.optim.SGD(rate, 0.5), 4.5)],
)
def test_a_first_step(mesh, wrap, make, shards):
    w = fh.Variable(fh.zeros(2 * SHARD // 8, device=mesh))
    g, optimizer = fh.ones(w.shape, device=mesh), make(1.0)
    step = wrap(lambda g: optimizer.apply(g, w))
    ballast = leaving(int(shards * SHARD), mesh.devices[1])
    step(g)
    with pytest.raises(MemoryError):
        mesh._owner.sync()
    del ballast
    assert not w.numpy().any()
    step(g)
    np.testing.assert_allclose(w.numpy(), -1)


def test_an_update_that_has_to_copy_its_variable(mesh):
    w = fh.Variable(fh.zeros(2 * SHARD // 8, device=mesh))
    before = w.read()
    ballast = leaving(SHARD // 2, mesh.devices[0])
    w.assign_add(1)
    with pytest.raises(MemoryError):
        mesh._owner.sync()
    del ballast
    assert not w.numpy().any()
    assert w.assign_add(1).numpy().all() and not before.numpy().any()


def test_a_write_that_all_have_agreed_on_is_not_refused():
    """Another session may take the room between the vote and the verdict."""
    memory = RationedMemory(LIMIT, LIMIT)
    with memory.reserved(LIMIT):
        with overdrawing(), memory.reserved(SHARD):
            assert memory.used == LIMIT + SHARD
        with pytest.raises(MemoryError), memory.reserved(SHARD):
            pass
