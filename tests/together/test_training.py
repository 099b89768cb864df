"""A training step with each of the other things that a user may have switched on."""

import itertools

import numpy as np
import pytest

import farhand as fh
from examples.logging_device import LoggingDevice
from farhand import collectives
from tests.support import PS, W0, W1
from tests.together.training import RATE, Training, Y, components

PAIR = [W0, W1]
EAGER_AND_TRACED = pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])


@EAGER_AND_TRACED
def test_a_profile_leads_from_each_component_to_the_users_line(session, traced):
    training = Training(PAIR, traced=traced)
    with fh.profile() as profile:
        training.run(3)
    training.assert_has_taken(3)
    reductions = [cost for cost in profile.ops if cost.name == "all_reduce"]
    assert len({cost.task for cost in reductions}) == 2
    assert [cost.calls for cost in reductions] == [3, 3]
    assert all("training.py" in cost.line for cost in profile.ops)


@EAGER_AND_TRACED
def test_on_a_custom_device(session, folder, traced):
    training = Training(LoggingDevice(W1), folder, traced=traced)
    training.run(2)
    training.checkpoint.save()
    training.run(1)
    training.assert_has_taken(3)
    training.checkpoint.restore()
    training.run(2)
    training.assert_has_taken(4)


@EAGER_AND_TRACED
def test_on_a_parallel_device_of_custom_devices(session, traced):
    training = Training([LoggingDevice(W0), LoggingDevice(W1)], traced=traced)
    training.run(3)
    training.assert_has_taken(3)


@EAGER_AND_TRACED
def test_with_a_component_in_this_process(session, traced):
    training = Training([fh.asarray(0).device, W0, W1], traced=traced)
    training.run(3)
    training.assert_has_taken(3)


@EAGER_AND_TRACED
def test_with_copies_forbidden(session, folder, traced):
    training = Training(PAIR, folder, traced=traced)
    session.copy_policy = "explicit"
    training.run(3)
    training.checkpoint.save()
    training.checkpoint.restore()
    training.assert_has_taken(3)


@EAGER_AND_TRACED
@pytest.mark.parametrize("where", [None, PS], ids=["here", "ps"])
def test_with_a_learning_rate_in_a_plain_variable(session, traced, where):
    training = Training(PAIR, traced=traced)
    rate = training.optimizer.learning_rate = fh.Variable(RATE, device=where)
    training.run(2)
    rate.assign(0.0)
    training.run(1)
    training.assert_has_taken(2)


def test_in_a_loop_on_the_device(session):
    training = Training(PAIR)

    @fh.function
    def epoch(x, y):
        def body(i):
            training.step(x, y)
            return (i + 1,)

        return fh.while_loop(lambda i: i < 3, body, (0,))

    epoch(*training.batch)
    epoch(*training.batch)
    training.assert_has_taken(6)


def test_a_custom_device_inside_a_function_under_its_tape(session):
    logged = LoggingDevice(W1)

    @fh.function
    @fh.grad
    def gradient(x):
        with fh.device(logged):
            y = fh.sin(x)
        return fh.sum(y * x)

    np.testing.assert_allclose(
        gradient(fh.asarray(Y, device=W0)).numpy(), np.sin(Y) + Y * np.cos(Y)
    )


def test_a_step_that_is_saved_and_loaded(session, tmp_path):
    training = Training(PAIR)
    training.step.trace(*training.batch).save(tmp_path / "step")
    step = fh.graphs.load(tmp_path / "step")
    training = Training([PS, W0])
    state = training.optimizer.state(training.w)
    for _ in range(3):
        step(*training.batch, training.w, *state.values())
    training.assert_has_taken(3)


def test_a_rank_without_room_in_a_function_changes_no_replica(session):
    pair = fh.ParallelDevice(PAIR)
    total = fh.Variable(0.0, device=pair)

    @fh.function
    def step(x):
        total.assign_add(fh.sum(collectives.all_gather(x)))

    x = fh.ones(2 << 20, device=pair)
    ballast = fh.zeros(12 << 20, device=W1)
    step(x)
    with pytest.raises(MemoryError, match="memory limit"):
        session.sync()
    assert components(total) == [0, 0]
    del ballast
    step(x)
    assert components(total) == [4 << 20] * 2


@pytest.mark.parametrize("dtype", [fh.bfloat16, fh.float16])
@EAGER_AND_TRACED
def test_half_precision_keeps_its_dtype_through_views_collectives_and_both_modes(
    session, dtype, traced
):
    def loss(x):
        y = x.copy()
        y[1:] *= x[:-1]
        return fh.sum(collectives.all_reduce(y, "mean") ** 2)

    def both(x):
        return fh.jvp(fh.grad(loss), (x,), (fh.ones_like(x),))

    pair = fh.ParallelDevice(PAIR)
    values = np.array([[1, 2, 0.5], [2, -1, 1]])
    exact = both(pair.pack(list(values)))  # every step is exact in eight bits
    halves = (fh.function(both) if traced else both)(pair.pack(list(values.astype(dtype))))
    for half, full in zip(halves, exact, strict=True):
        np.testing.assert_array_equal(
            components(half), np.astype(np.array(components(full)), dtype), strict=True
        )


def test_cut_connections_neither_skip_nor_repeat_a_step(rig):
    workers = rig.start(2, relayed=True)
    session = rig.connect()
    training = Training(PAIR)
    session.sync()
    steps = 0
    for nbytes, worker in zip([1, 300, 50, 700, 150, 1000], itertools.cycle(workers)):
        relay, connections = worker.relay, worker.relay.connections
        relay.after(nbytes, relay.cut)
        while relay.connections == connections:
            components(training.run(2))
            steps += 2
    training.assert_has_taken(steps)


def test_in_synchronous_mode(cluster, folder):
    with fh.connect(cluster, synchronous=True):
        for traced in (False, True):
            training = Training(PAIR, folder, traced=traced)
            training.checkpoint.restore()
            training.run(2)
            training.checkpoint.save()
        training.assert_has_taken(4)


def test_components_that_disagree_on_a_loop_with_a_collective_are_told_so(session):
    @fh.function
    def grow(x):
        return fh.while_loop(lambda x: x < 4, lambda x: (x + collectives.all_reduce(x),), (x,))[0]

    pair = fh.ParallelDevice(PAIR)
    with pytest.raises(ValueError, match="disagree"):
        grow(pair.pack([1.0, 5.0]))
    assert components(grow(pair.pack([1.0, 1.0]))) == [9, 9]
