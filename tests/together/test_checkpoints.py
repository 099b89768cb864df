"""Checkpoints of variables on parallel devices, with optimisers, functions and the scheduler."""

import contextvars
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import farhand as fh
from farhand._cluster import steps
from tests.faults.test_interrupts import interrupt_at
from tests.support import PS, W0, W1, wait_until
from tests.together.training import RATE, Training, X, Y, components, weights_after

PAIR = [W0, W1]


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_training_goes_on_from_any_number_of_devices_to_any_other(session, folder, traced):
    for done, where in enumerate([PAIR, [PS, W1, W0], W1, [W0], [W1, W1, W0, W0], PAIR]):
        training = Training(where, folder, traced=traced)
        assert training.checkpoint.restore() == (done or None)
        training.run(2)
        training.assert_has_taken(2 * done + 2)
        training.checkpoint.save()


def test_a_restore_rewinds_a_step_that_is_already_traced(session, folder):
    training = Training(PAIR, folder)
    for step in (0, 3):
        training.checkpoint.save(step)
        training.run(3)
    for step in (3, 0):
        training.checkpoint.restore(step)
        training.run(2)
        training.assert_has_taken(step + 2)
    assert training.step.trace_count == 1


def test_saving_and_restoring_in_the_devices_block_and_under_a_tape(session, folder):
    training = Training(PAIR, folder)
    with training.device, fh.GradientTape():
        training.run(2)
        training.checkpoint.save()
        training.run(2)
        training.checkpoint.restore()
    training.assert_has_taken(2)


@pytest.mark.parametrize("dtype", [fh.bfloat16, fh.bool, fh.complex64, fh.uint8])
@pytest.mark.parametrize("shapes", [[(), ()], [(0, 2), (3, 2)]], ids=["scalars", "uneven"])
@pytest.mark.sampled
def test_components_keep_their_order_and_their_bits(session, folder, dtype, shapes):
    values = [np.full(shape, rank).astype(dtype) for rank, shape in enumerate(shapes)]
    fh.Checkpoint(folder, [fh.Variable(fh.ParallelDevice(PAIR).pack(values))]).save()
    v = fh.Variable(fh.ParallelDevice([PS, W0]).pack([np.ones_like(x) for x in values]))
    fh.Checkpoint(folder, [v]).restore()
    for restored, value in zip(components(v), values, strict=True):
        np.testing.assert_array_equal(restored, value, strict=True)


def test_a_nested_parallel_device(session, folder):
    inner = [fh.ParallelDevice(PAIR), fh.ParallelDevice([PS, W0])]
    grid = fh.ParallelDevice(inner)
    v = fh.Variable(grid.pack([inner[0].pack([0.0, 1.0]), inner[1].pack([2.0, 3.0])]))
    checkpoint = fh.Checkpoint(folder, [v])
    checkpoint.save()
    v.assign(9.0)
    checkpoint.restore()
    assert [components(row) for row in grid.unpack(v)] == [[0, 1], [2, 3]]


def test_a_component_in_this_process(session, folder):
    pair = fh.ParallelDevice([fh.asarray(0).device, W1])
    v = fh.Variable(pair.pack([1.0, 2.0]))
    checkpoint = fh.Checkpoint(folder, [v])
    checkpoint.save()
    v.assign(9.0)
    checkpoint.restore()
    assert components(v) == [1, 2]


def test_a_refused_restore_changes_no_component(session, folder):
    pair, triple = fh.ParallelDevice(PAIR), fh.ParallelDevice([W0, W1, PS])
    fh.Checkpoint(
        folder, [fh.Variable(1.0, device=pair), fh.Variable(pair.pack([2.0, 3.0]))]
    ).save()
    variables = [fh.Variable(0.0, device=triple) for _ in range(2)]
    with pytest.raises(ValueError, match="2 different values"):
        fh.Checkpoint(folder, variables).restore()
    assert [components(v) for v in variables] == [[0, 0, 0]] * 2


def test_restored_components_on_one_worker_share_nothing(session, folder):
    fh.Checkpoint(folder, [fh.Variable(np.ones(2), device=W0)]).save()
    twice = fh.ParallelDevice([W0, W0])
    v = fh.Variable(np.zeros(2), device=twice)
    fh.Checkpoint(folder, [v]).restore()
    v += twice.pack([1.0, 2.0])
    np.testing.assert_array_equal(components(v), [[2, 2], [3, 3]])


def test_a_bfloat16_table_with_sparse_updates_resumes_bit_for_bit(session, folder):
    def start():
        pair = fh.ParallelDevice(PAIR)
        table = fh.Variable(fh.ones((4, 2), dtype=fh.bfloat16), device=pair)
        optimizer = fh.optim.Adam(0.125)

        @fh.function
        def step(ids):
            with fh.GradientTape() as tape:
                loss = fh.sum(table[ids] ** 2)
            optimizer.apply(fh.collectives.all_reduce(tape.gradient(loss, table)), table)

        ids = pair.pack([np.array([0, 0]), np.array([0, 2])])
        return table, lambda: step(ids), fh.Checkpoint(folder, [table], optimizer=optimizer)

    table, step, checkpoint = start()
    step()
    np.testing.assert_array_equal(components(table)[1][:, 0], [0.875, 1, 0.875, 1])
    checkpoint.save()
    step()
    resumed, step, checkpoint = start()
    checkpoint.restore()
    step()
    np.testing.assert_array_equal(components(resumed), components(table), strict=True)


def test_the_scheduler_goes_on_from_a_data_parallel_run(session, folder):
    training = Training(PAIR, folder)
    training.run(3)
    training.checkpoint.save()

    w, optimizer = fh.Variable(np.zeros(3), device=PS), fh.optim.Adam(RATE)
    checkpoint = fh.Checkpoint(folder, {"w": w}, optimizer=optimizer)

    def step(x, y):
        optimizer.apply(fh.grad(lambda w: fh.mean((x @ w - y) ** 2))(w), w)

    with fh.Scheduler() as scheduler:
        for _ in range(2):
            checkpoint.restore()
            for _ in range(2):
                scheduler.submit(step, X, Y).result()
            np.testing.assert_allclose(w.numpy(), weights_after(5))


def test_a_save_holds_no_half_of_a_scheduled_step(session, folder, gate):
    weights, restored = ([fh.Variable(0.0, device=PS) for _ in range(2)] for _ in range(2))

    def step(x):
        weights[0].assign_add(1)
        weights[1].assign_add(gate(x))

    with fh.Scheduler() as scheduler, ThreadPoolExecutor(1) as pool:
        scheduler.submit(step, np.float64(1))
        gate.wait_until_reached()
        saving = pool.submit(fh.Checkpoint(folder, weights).save)
        try:
            wait_until(lambda: steps._snapshots or saving.done())
        finally:
            gate.open()
        saving.result()
    fh.Checkpoint(folder, restored).restore()
    assert fh.fetch(restored) == [1, 1]


def test_ctrl_c_at_any_point_of_a_snapshot_holds_no_scheduled_call_back():
    for step in itertools.count():
        if not interrupt_at(step, lambda: steps.between_steps([], bool)):
            break
        assert not steps._snapshots
    assert step > 5


def test_ctrl_c_at_any_point_of_a_restore_changes_all_variables_or_none(session, folder):
    variables = [fh.Variable(1.0, device=where) for where in (W0, "/job:localhost", W0)]
    checkpoint = fh.Checkpoint(folder, variables)
    checkpoint.save()
    outcomes = set()
    for step in itertools.count(0, 7):
        for variable in variables:
            variable.assign(2)
        session.sync()
        if not contextvars.copy_context().run(interrupt_at, step, checkpoint.restore):
            break
        outcomes.add(tuple(map(float, variables)))
    assert outcomes == {(1, 1, 1), (2, 2, 2)}
