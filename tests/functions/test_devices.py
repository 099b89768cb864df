"""Where a call runs, and calls that span workers."""

import gc
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import farhand as fh
from farhand._functions import launch
from farhand.errors import OutOfMemoryError, WorkerLostError
from tests.support import PS, W0, W1


def test_one_trace_runs_wherever_the_call_is_placed(session):
    f = fh.function(lambda x: x + fh.ones(2) + fh.asarray([1.0, 2.0]))
    x = fh.zeros(2, device=W0)
    assert f(x).device == x.device
    with fh.device(W1):
        assert f(x).device == fh.zeros(1).device
    fh.set_default_device(PS)
    result = f(np.zeros(2))
    assert (result.device, result.tolist()) == (fh.zeros(1).device, [2, 3])
    assert f.trace_count == 1


def test_ops_follow_arguments_that_lie_on_several_workers(session):
    f = fh.function(lambda a, b: (fh.sum(a * a), fh.sum(b * b)))
    a, b = fh.ones(3, device=W0), fh.ones(3, device=W1)
    session.copy_policy = "explicit"
    for first, second in [(a, b), (b, a), (a, a)]:
        assert [y.device for y in f(first, second)] == [first.device, second.device]


def test_each_task_runs_its_part_and_nothing_passes_through_the_client(session, monkeypatch):
    w = fh.Variable(np.eye(2), device=PS)

    @fh.function
    def f(x):
        hidden = fh.tanh(x @ w) + 1
        with fh.device(W1):
            return fh.sum(hidden * 2) - 1

    x = fh.zeros((1, 2), device=W0)
    parts = f.trace(x).parts(x)
    assert [(device, [node.op for node in graph.nodes]) for device, graph in parts] == [
        (w.device, ["read_variable"]),
        (x.device, ["matmul", "tanh", "add"]),
        (fh.zeros(1, device=W1).device, ["multiply", "sum", "subtract"]),
    ]
    session.copy_policy = "explicit"
    with monkeypatch.context() as patch:
        patch.setattr(type(x.device), "_download", None)
        result = f(x)
    assert float(result) == 3


def test_a_failure_reaches_every_result_and_stops_later_updates(session):
    steps = fh.Variable(0.0, device=PS)

    def f(x, i):
        with fh.device(W1):
            picked = fh.take(x, i)
        with fh.device(W0):
            unrelated = x + 1
        steps.assign_add(fh.sum(unrelated))
        return picked, unrelated

    line = f"{__file__}:{f.__code__.co_firstlineno + 2}"
    f, x = fh.function(f), fh.zeros(1, device=W0)
    for result in f(x, np.array([4])):
        with pytest.raises(IndexError, match=f"task:1/device:CPU:0, called at {line}"):
            result.numpy()
    assert float(steps) == 0
    assert fh.fetch(f(x, np.array([0]))) == ([0], [1])
    assert float(steps) == 1


def test_a_failure_ends_a_part_that_would_run_for_ever(session):
    @fh.function
    def f(x, i):
        with fh.device(W0):
            endless = fh.while_loop(lambda y: y[0] == 0, lambda y: y * 2, x)
        with fh.device(W1):
            return endless, fh.take(x, i)

    for result in f(fh.zeros(1), fh.asarray([4])):
        with pytest.raises(IndexError, match="task:1"):
            result.numpy()
    assert [y.item() for y in f(fh.ones(1), fh.asarray([0]))] == [1, 1]


def test_opposing_calls_from_several_threads_do_not_deadlock(session):
    @fh.function
    def bounce(x, there, back):
        for _ in range(3):
            x = (x.to_device(there) + 1).to_device(back) + 1
        return x

    results = []

    def run(there, back):
        x = fh.zeros((), device=back)
        for _ in range(10):
            x = bounce(x, there, back).to_device(there).to_device(back)
        results.append(float(x))

    threads = [threading.Thread(target=run, args=pair) for pair in [(W0, W1), (W1, W0)] * 2]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [60] * 4


def test_a_collective_among_a_list_keeps_its_ranks(session):
    @fh.function
    def f(x):
        totals = fh.collectives.all_reduce([x.to_device(W0), fh.ones(2, device=W1)])
        return totals, [total * 2 for total in totals]

    for group, expected in zip(f(np.ones(2)), ([2, 2], [4, 4]), strict=True):
        assert [y.device for y in group] == [fh.zeros(1, device=d).device for d in (W0, W1)]
        assert [y.tolist() for y in group] == [expected] * 2


def test_a_data_parallel_step(session):
    parallel = fh.ParallelDevice([W0, W1])
    with parallel:
        w = fh.Variable([1.0, 1.0])

    @fh.function
    def step(x):
        loss, gradient = fh.value_and_grad(lambda w: fh.sum(x @ w))(w)
        w.assign_sub(fh.collectives.all_reduce(gradient))
        return loss

    for rows in (1, 2):  # the second time, the components differ in shape
        losses = step(parallel.pack([np.ones((1, 2)), np.full((rows, 2), 2.0)]))
    assert fh.fetch(parallel.unpack(losses)) == (-4, -16)
    assert [part.tolist() for part in parallel.unpack(w.read())] == [[-7, -7]] * 2


@pytest.mark.final_losses
def test_workers_that_restart_or_join_get_the_function_and_limits_hold_inside_it():
    @fh.function
    def f(x):
        with fh.device(W0):
            return x * 2 + np.ones(2)

    with fh.LocalCluster(1, memory_limit=8 << 20, spill_limit=0) as cluster:
        with fh.connect(cluster) as session:
            old = f(np.ones(2))
            assert old.tolist() == [3, 3]
            cluster.restart(W0)
            with pytest.raises(WorkerLostError):
                old.numpy()
            assert f(np.ones(2)).tolist() == [3, 3]

            anywhere = fh.function(lambda x: x + 1)
            assert anywhere(f(np.ones(2))).tolist() == [4, 4]
            cluster.add_worker("worker")
            with fh.device(W1):
                assert anywhere(np.ones(2)).tolist() == [2, 2]
                check_memory_limit()
            assert session.stats(W1).live_bytes == 0
        with fh.connect(cluster):
            assert f(np.ones(2)).tolist() == [3, 3]
    assert f.trace_count == 1


def check_memory_limit():
    one = fh.ones(1)
    too_much = [
        lambda x: fh.sum(fh.tile(x, (2 << 20,))),
        lambda x: fh.exp(fh.broadcast_to(x, (2 << 20,))) + 1,
        lambda x: fh.sum(fh.stack([fh.tile(x + i, (8000,)) for i in range(200)])[0]),
        lambda x: fh.while_loop(lambda y: y[0] > 0, lambda y: fh.concat([y, y]), x),
    ]
    for f in too_much:
        with pytest.raises(OutOfMemoryError, match="memory limit"):
            fh.function(f)(one).numpy()

    def one_at_a_time(x):
        for _ in range(10):
            x = fh.mean(fh.tile(x, (1 << 19,)), keepdims=True)
        return x

    assert fh.function(one_at_a_time)(one).tolist() == [1]


def test_hopping_between_workers_takes_memory_in_proportion(session):
    x = fh.ones(3, device=W0)

    def peak(hops):
        def relay(x):
            for hop in range(hops):
                with fh.device((W0, W1)[hop % 2]):
                    x = fh.sin(x)
            return x

        graph = fh.function(relay).trace(x)
        tracemalloc.start()
        try:
            assert len(graph.parts(x)) == hops
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)
    assert peak(500) < 15 * peak(50)


@pytest.mark.parametrize(
    "call",
    [
        fh.function(lambda x: x + 1),
        lambda x: np.block([[x, x]]),
        lambda x: np.linalg.multi_dot([x, x, x]),
    ],
)
def test_a_call_lets_go_of_its_arguments_without_the_collector(session, call):
    gc.collect()
    gc.disable()
    try:
        before = session.stats(W0).live_bytes
        call(fh.ones((2, 2), device=W0)).numpy()
        assert session.stats(W0).live_bytes == before
    finally:
        gc.enable()


def test_a_collective_that_nothing_reads_is_freed_before_the_next(session, monkeypatch):
    made, alive, drive = [], [], launch._drive

    def noting(*arguments):
        alive.append(sum(x() is not None for x in made))
        results = drive(*arguments)
        made.extend(map(weakref.ref, results))
        return results

    @fh.function
    def gather_often(x):
        for _ in range(6):
            fh.collectives.all_gather(x)
        return x + 1

    monkeypatch.setattr(launch, "_drive", noting)
    with fh.ParallelDevice(session.devices()[:2]):
        gather_often(fh.ones(3))
    assert len(alive) == 6 and max(alive) <= 1
