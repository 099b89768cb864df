"""Failures, and the targets of updates that failed, are the same after a loss."""

import pytest

import farhand as fh
from farhand.errors import CancelledError, FailedPreconditionError, WorkerLostError
from tests.recovery.support import cut
from tests.support import W0, W1, wait_until


def test_damage_that_has_yet_to_be_raised_outlives_a_cut_and_a_loss(pair, session):
    damaged = []
    for task in (W0, W1):
        with fh.device(task):
            x, variable, deleted = fh.ones(3), fh.Variable(fh.ones(3)), fh.Variable(0)
            deleted.delete()
            x[fh.asarray([9])] = 2
            variable.assign_add(fh.ones(3)[fh.asarray([0, 1, 9])])
        damaged.append((x, variable, deleted))
    passed = damaged[0][0].to_device(W1)
    links = session._links()
    for link in links:  # `sync` would raise the errors, and so mend their targets
        link.sync()()
        link.hasten_cut()
    wait_until(lambda: all(link.log.cut for link in links))
    pair.workers[0].kill()
    for x, variable, deleted in damaged:
        for target in (x, variable):
            with pytest.raises(IndexError):
                target.numpy()
            assert target.tolist() == [1, 1, 1]
        with pytest.raises(FailedPreconditionError, match="deleted"):
            deleted.numpy()
    with pytest.raises(IndexError):
        passed.numpy()
    session.sync()


def test_a_function_that_was_stopped_halfway_is_not_imitated(pair, session, gate, monkeypatch):
    count, spared = fh.Variable(0, device=W0), fh.Variable(5, device=W0)

    @fh.function
    def run():
        def step(i):
            count.assign_add(gate(i * 0 + 1))
            return i + 1

        return fh.while_loop(lambda i: i < 1000, step, [fh.asarray(0)])

    cut(session)
    monkeypatch.setattr(count.device._link, "ask_for_cut", lambda *_: None)
    with fh.device(W0):
        run()
    gate.wait_until_reached()
    session.cancel()
    gate.open()
    with pytest.raises(CancelledError):
        count.numpy()
    assert int(count) == 1
    pair.workers[0].kill()
    for _ in range(2):
        with pytest.raises(WorkerLostError, match="stopped halfway"):
            count.numpy()
    assert int(spared) == 5
