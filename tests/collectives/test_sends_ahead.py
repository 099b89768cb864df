"""A worker that waits has already made the sends after that, unless their values may change."""

import numpy as np
import pytest

import farhand as fh
from farhand._runtime.dispatch import dispatch
from farhand_core.ops.elementwise import ADD
from tests.faults.rig import Rig
from tests.support import W0, W1

W2 = "/job:worker/task:2"


@pytest.fixture(scope="module")
def _daemons():
    with Rig() as rig:
        rig.start(3)
        yield rig


@pytest.fixture
def session(_daemons):
    with _daemons.borrowed() as rig:
        yield rig.connect_when_empty()


def test_values_and_variables_leave_before_a_wait_and_after_their_updates(session, gate):
    x, source = fh.arange(6, device=W0).reshape(2, 3).T + 0, fh.zeros((), device=W2)
    variable = fh.Variable(np.arange(3), device=W0)

    def program(late):
        first = x.to_device(W1)
        stuck = late.to_device(W0) + 1
        early = [x.to_device(W1), variable.to_device(W1)]
        variable.assign_add(1)
        return [first, *early], [variable.to_device(W1), stuck.to_device(W1)]

    program(source)  # so that it needs no command, which would take the lock
    late = gate(source)
    with x.device._link.batches.lock:  # which keeps it in one batch
        early, rest = program(late)
    np.testing.assert_equal(
        fh.fetch(early, timeout=60), [*[np.arange(6).reshape(2, 3).T] * 2, [1, 2, 3]]
    )
    gate.open()
    np.testing.assert_equal(fh.fetch(rest), [[2, 3, 4], 1])


def test_no_send_goes_ahead_of_a_write_that_was_interrupted(session):
    x, other = fh.zeros(2, device=W0), fh.zeros(2, device=W0)

    def program():
        other.to_device(W1)
        dispatch(ADD, [x.handle, 1], {}, x.device, donate=True)  # all that Ctrl-C leaves of `+=`
        return x.to_device(W1)

    program()
    with x.device._link.batches.lock:
        copy = program()
    assert copy.numpy().tolist() == (x + 0).numpy().tolist() == [2, 2]
