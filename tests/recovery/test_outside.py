"""Replays of ops that write files, or run a client's code."""

import numpy as np
import pytest

import farhand as fh
from farhand.errors import WorkerLostError
from farhand_core.files import access, joint
from farhand_core.specs import TensorSpec
from tests.faults.rig import meanwhile
from tests.support import W0, wait_until


def test_a_worker_that_was_given_up_does_not_replace_a_later_save(pair, session, gate):
    x = fh.ones(2, device=W0)
    old = x.device._link.attachment
    held = gate(x)
    gate.wait_until_reached()
    saved = meanwhile(lambda: fh.io.save("latest.npy", held))
    wait_until(lambda: x.device._link._waiters)
    x.numpy()  # which is answered as it arrives, behind the save
    pair.workers[0].freeze()
    old.dismiss, dismiss = lambda: None, old.dismiss  # as if that news were slow to get there
    old.wake, old.error = type(old.wake)(), WorkerLostError("it is silent", task=W0)
    x.device._link.lose(old, old.error)
    gate.open()
    saved.result(30)
    fh.io.save("latest.npy", x + 1)
    pair.workers[0].thaw()
    wait_until(lambda: list(pair.root.glob(".latest.npy.*")))
    dismiss()
    wait_until(lambda: not list(pair.root.glob(".latest.npy.*")))
    assert np.load(pair.root / "latest.npy").tolist() == [2, 2]


def test_a_joint_save_can_be_begun_twice(tmp_path):
    specs, box = {"": TensorSpec((3,), "int64")}, ((0, 3),)
    with access.own_files(), joint.drafting(str(tmp_path / "x.npy"), 7) as draft:
        places = draft.begin(specs)
        draft.write(places[""], specs[""], box, np.arange(3), bool)
        assert draft.begin(specs) == places
        draft.publish(specs, {"": [box]})
    assert np.load(tmp_path / "x.npy").tolist() == [0, 1, 2]


def test_a_long_listing_stays_out_of_the_log(pair, session):
    np.savez(pair.root / "many.npz", **{f"{n:0200}": np.ones(1) for n in range(500)})
    x = fh.ones(1, device=W0)
    assert len(fh.io.describe("many.npz", device=W0)) == 500
    assert x.device._link.log.nbytes < 50_000
    (pair.root / "many.npz").unlink()
    pair.workers[0].kill()
    assert x.tolist() == [1]
    session.sync()


@pytest.mark.usefixtures("replayed")
def test_a_function_that_gives_other_values_is_found_out(pair, session):
    x = fh.ones(4, device=W0)
    pure = fh.map_blocks(lambda block: block * 2, x)
    drawn = fh.map_blocks(lambda block: np.random.default_rng().random(block.shape), x)
    session.sync()
    pair.workers[0].kill()
    assert pure.tolist() == [2] * 4
    with pytest.raises(WorkerLostError, match="gives other values"):
        drawn.numpy()
