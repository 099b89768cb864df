"""A write that one worker has made when the other is lost, before the client has heard of it."""

import numpy as np
import pytest

import farhand as fh
from farhand.errors import CancelledError, WorkerLostError

pytestmark = pytest.mark.usefixtures("replayed")


def unheard(session, worker, write):
    """Has `write` made on both workers, while the replies of one go astray."""
    session.sync()
    lost, other = [session.devices()[n]._link for n in (worker, 1 - worker)]
    attachment, receive = lost.attachment, lost.receive
    lost.receive = lambda source, reply: source is attachment or receive(source, reply)
    write()
    lost.sync()  # or its ops would wait for a reply before they leave
    other.sync()()


@pytest.mark.parametrize(("victim", "kind"), [(0, fh.asarray), (1, fh.Variable)])
def test_a_cancel_during_the_replay_spares_it(pair, session, gate, victim, kind):
    mesh = fh.Mesh(session.devices(), min_shard_bytes=0)
    x, held = kind(mesh.shard(np.zeros(6), "all")), []
    step = mesh.shard(np.arange(6.0), "all")

    def write():
        held.append(gate(fh.ones(1, device=mesh.devices[victim])))
        x.__iadd__(step[::-1] * 2)

    gate.open()
    unheard(session, victim, write)
    for mark in gate.folder.iterdir():
        mark.unlink()
    pair.workers[victim].kill()
    gate.wait_until_reached()
    later = held[0] + 1
    session.cancel()
    gate.open()
    assert x.numpy().tolist() == [10, 8, 6, 4, 2, 0]
    with pytest.raises(CancelledError):
        later.numpy()


@pytest.mark.parametrize(("victim", "kind"), [(0, fh.Variable), (1, fh.asarray)])
def test_if_it_cannot_be_made_again_no_half_of_it_is_read(pair, session, victim, kind):
    np.save(pair.root / "steps.npy", np.ones(2000))
    with fh.Mesh(session.devices(), min_shard_bytes=0):
        x, step = kind(fh.zeros(2000)), fh.io.load("steps.npy")
    unheard(session, victim, lambda: x.__iadd__(step))
    np.save(pair.root / "steps.npy", np.where(np.arange(2000) // 1000 == victim, 5.0, 1.0))
    pair.workers[victim].kill()
    for _ in range(2):
        with pytest.raises(WorkerLostError, match="has changed"):
            x.numpy()
