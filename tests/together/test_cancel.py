"""Cancelling while a collective is under way: in its data, in a function, in a backward pass."""

import numpy as np
import pytest

import farhand as fh
from farhand import collectives
from farhand.errors import CancelledError
from tests.collectives.support import expected, placed, start_with_lane_relay
from tests.faults.rig import Rig, large
from tests.support import PS, W0, W1, wait_until
from tests.together.training import Training, components

NAMES = ["all_reduce", "reduce_scatter", "all_gather", "broadcast", "all_to_all"]
PAIR = [W0, W1]


def assert_works(name, arrays, ranks):
    results = fh.fetch(getattr(collectives, name)(ranks))
    for result, value in zip(results, expected(name, arrays), strict=True):
        np.testing.assert_array_equal(result, value)


def hold(session, gate):
    """Lets the work so far finish, and then keeps the second worker from starting any more."""
    session.sync()
    gate(fh.ones(1, device=W1))
    gate.wait_until_reached()


def outcome(x):
    """Returns the value of `x`, or None if it was cancelled."""
    try:
        return x.numpy()
    except CancelledError:
        return None


def assert_right_or_cancelled(name, arrays, results):
    for result, value in zip(map(outcome, results), expected(name, arrays), strict=True):
        assert result is None or np.array_equal(result, value)


@pytest.fixture(scope="module")
def lanes():
    with Rig() as rig:
        yield rig, [start_with_lane_relay(rig) for _ in PAIR]


@pytest.mark.parametrize("name", NAMES)
def test_in_the_middle_of_the_data(lanes, name):
    daemons, relays = lanes
    arrays = [large(4), -3 * large(4)]
    with daemons.borrowed() as rig:
        session = rig.connect()
        ranks = placed(arrays, PAIR)
        relays[0].after(1 << 20, relays[0].partition)
        results = getattr(collectives, name)(ranks)
        wait_until(lambda: not relays[0]._flowing.is_set())
        session.cancel()
        relays[0].heal()
        assert_right_or_cancelled(name, arrays, results)
        assert_works(name, arrays, ranks)
        del results
        wait_until(lambda: {session.stats(task).live_bytes for task in PAIR} == {arrays[0].nbytes})


@pytest.mark.parametrize("length", [6, 60_000], ids=["small", "large"])
@pytest.mark.sampled
def test_at_any_point_of_a_queue_of_collectives(session, length):
    arrays = [rank + np.arange(length) for rank in range(3)]
    ranks = placed(arrays, [W0, W1, PS])
    for awaited in range(10):
        queue = [(name, getattr(collectives, name)(ranks)) for name in 2 * NAMES]
        queue[awaited % 10][1][awaited % 3].numpy()
        session.cancel()
        assert_works(NAMES[awaited % 5], arrays, ranks)
        for name, results in queue:
            assert_right_or_cancelled(name, arrays, results)


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_training_steps_that_wait_for_a_rank_change_no_replica(session, gate, traced):
    training = Training(PAIR, traced=traced)
    training.run(2)
    hold(session, gate)
    training.run(3)
    session.cancel()
    gate.open()
    with pytest.raises(CancelledError):
        components(training.w)
    training.assert_has_taken(2)
    training.run(2)
    training.assert_has_taken(4)


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_cancelling_the_first_step_leaves_the_optimiser_usable(session, gate, traced):
    training = Training(PAIR, traced=traced)
    hold(session, gate)
    training.run(1)
    session.cancel()
    gate.open()
    with pytest.raises(CancelledError):
        components(training.w)
    training.run(2)
    training.assert_has_taken(2)


def test_a_backward_pass_can_be_asked_for_again(session, gate):
    pair = fh.ParallelDevice(PAIR)
    x = pair.pack([1.0, 2.0])
    with fh.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = collectives.all_reduce(x * x) ** 2
    hold(session, gate)
    cancelled = tape.gradient(y, x)
    session.cancel()
    gate.open()
    assert [outcome(part) for part in pair.unpack(cancelled)] == [None, None]
    assert components(tape.gradient(y, x)) == [40, 80]


def test_another_sessions_collective_goes_on(cluster, session, gate):
    ranks = placed([large(1), large(1)], PAIR)
    with fh.connect(cluster) as other:
        theirs = placed([large(1), large(1)], other.devices()[-2:])
        totals = collectives.all_reduce([ranks[0], gate(ranks[1])])
        gate.wait_until_reached()
        collectives.all_reduce(theirs)
        other.cancel()
        gate.open()
        np.testing.assert_array_equal(fh.fetch(totals), [2 * large(1)] * 2)


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_copies_and_constants_that_were_cancelled_are_sent_again(session, gate, traced):
    pair = fh.ParallelDevice(PAIR)
    table = np.arange(1000.0)
    here, there = fh.asarray(2.0), fh.asarray(3.0, device=PS)

    def eager(x):
        return collectives.all_reduce(fh.max(x * table) * here + there + pair.device_ids)

    x = pair.pack([1.0, 2.0])
    function = fh.function(eager) if traced else eager
    hold(session, gate)
    function(x)
    session.cancel()
    gate.open()
    assert components(function(x)) == [6001, 6001]


def test_a_later_update_with_a_cancelled_operand_is_reported(session, gate):
    total = fh.Variable(1.0, device=W1)
    hold(session, gate)
    _, cancelled = collectives.all_reduce([fh.ones((), device=task) for task in PAIR])
    session.cancel()
    gate.open()
    total += cancelled
    with pytest.raises(CancelledError, match="skipped"):
        session.sync()
    assert float(total) == 1


@pytest.mark.parametrize("make", [fh.asarray, fh.Variable])
def test_the_target_of_a_dropped_update_raises_once(session, gate, make):
    x = make([[1.0, 2.0], [3.0, 4.0]], device=W1)
    hold(session, gate)
    x += 1
    row = x[0]
    session.cancel()
    gate.open()
    session.sync()
    with pytest.raises(CancelledError):
        x.numpy()
    assert x.tolist() == [[1, 2], [3, 4]]
    if make is fh.asarray:
        assert row.tolist() == [1, 2]
