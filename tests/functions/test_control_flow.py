"""`cond` and `while_loop`."""

import threading

import numpy as np
import pytest

import farhand as fh
from farhand.errors import (
    CancelledError,
    FailedPreconditionError,
    InvalidArgumentError,
    LimitExceededError,
)
from farhand_core.limits import MAX_GRAPH_DEPTH
from tests.support import PS, W0, W1, wait_until

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, fh.function], ids=["eager", "traced"])


@both_ways
def test_only_the_chosen_branch_runs(device, wrap):
    taken = fh.Variable([0, 0])

    def yes(x):
        taken[0] += 1
        return {"y": x * 2, "tag": 1}

    def no(x):
        taken[1] += 1
        return {"tag": 2, "y": fh.take(x, fh.asarray([1, 0]))}

    f = wrap(lambda x: fh.cond(fh.sum(x) > 0, yes, no, x))
    results = [f(fh.asarray(x)) for x in ([1.0, 2.0], [-1.0, 0.0], [3.0, 0.0])]
    assert [r["y"].tolist() for r in results] == [[2, 4], [0, -1], [6, 0]]
    assert [int(r["tag"]) for r in results] == [1, 2, 1]
    assert taken.tolist() == [2, 1]


def test_branches_may_differ_in_size(device):
    f = fh.function(lambda p, x: fh.cond(p, lambda: x, lambda: x[:1]) + 1)
    assert f(np.int64(7), fh.zeros(3)).tolist() == [1, 1, 1]
    assert f(np.int64(0), fh.zeros(3)).tolist() == [1]


@both_ways
def test_nested_loops_and_branches(device, wrap):
    def collatz_steps(n):
        def step(n, count):
            return fh.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

        return fh.while_loop(lambda n, _: n != 1, step, (n, 0))[1]

    def table(limit):
        def fill(state):
            state["steps"][state["n"]] = collatz_steps(state["n"])
            state["n"] += 1
            return state

        start = {"n": 1, "steps": fh.zeros(8, dtype=fh.int64)}
        return fh.while_loop(lambda state: state["n"] < limit, fill, start)["steps"]

    table = wrap(table)
    assert table(fh.asarray(8)).tolist() == [0, 0, 1, 7, 2, 5, 8, 16]
    assert table(fh.asarray(0)).tolist() == [0] * 8


def test_a_loop_is_one_op_and_leaves_its_start_alone(session):
    def step(i, x):
        x += 1
        return i + 1, x

    start = fh.zeros(2, device=W0)
    before = session.stats(W0).ops_executed
    _, x = fh.while_loop(lambda i, x: i < 500, step, (0, start))
    assert session.stats(W0).ops_executed == before + 1
    assert (x.tolist(), start.tolist()) == ([500, 500], [0, 0])


def test_a_carried_value_may_grow(device):
    def grow(i, x):
        return i + 1, fh.concat([x, x[-1:] * 2])

    assert fh.while_loop(lambda i, x: i < 3, grow, (0, fh.ones(1)))[1].tolist() == [1, 2, 4, 8]


def test_a_loop_sees_its_own_updates(device):
    v = fh.Variable(1)

    def step(total):
        v.assign(v * 2)
        return total + v

    assert int(fh.while_loop(lambda _: v < 16, step, 0)) == 2 + 4 + 8 + 16


def test_every_iteration_draws_new_numbers(device):
    @fh.function
    def draws():
        def row(i, table):
            def cell(j, table):
                table[i, j] = fh.random.uniform()
                return j + 1, table

            return i + 1, fh.while_loop(lambda j, _: j < 3, cell, (0, table))[1]

        return fh.while_loop(lambda i, _: i < 3, row, (0, fh.zeros((3, 3))))[1]

    assert len(np.unique(fh.fetch([draws(), draws()]))) == 18


def test_a_loop_can_span_workers(session):
    total = fh.Variable(0.0, device=PS)

    def step(i, x):
        with fh.device(W1):
            x = x * 2
        total.assign_add(x)
        return i + 1, x

    f = fh.function(lambda x: fh.while_loop(lambda i, x: i < 3, step, (0, x))[1] + total)
    assert float(f(fh.asarray(1.0, device=W0))) == 8 + 14


def test_mismatches_are_refused_when_traced():
    def traced(f):
        return fh.function(f)(fh.ones(2))

    with pytest.raises(InvalidArgumentError, match="cond: the branches must agree in dtypes"):
        traced(lambda x: fh.cond(x[0] > 0, lambda: x, lambda: x > 0))
    with pytest.raises(InvalidArgumentError, match="same form"):
        traced(lambda x: fh.cond(x[0] > 0, lambda: x, lambda: (x, x)))
    with pytest.raises(InvalidArgumentError, match="ambiguous"):
        traced(lambda x: fh.cond(x > 0, lambda: x, lambda: x))
    with pytest.raises(InvalidArgumentError, match="keep each value's dtype"):
        fh.while_loop(lambda i: i < 3, lambda i: i + 0.5, 0)
    with pytest.raises(InvalidArgumentError, match="return what it takes"):
        fh.while_loop(lambda i, j: i < 3, lambda i, j: i + 1, (0, 0))
    with pytest.raises(InvalidArgumentError, match="can't write"):
        traced(lambda x: fh.cond(x[0] > 0, lambda y: y.__iadd__(1), lambda y: y, x + 1))
    with pytest.raises(TypeError, match="needs functions"):
        fh.cond(True, 1, 2)


def test_a_value_cannot_leave_its_branch():
    def f(x):
        leaked = []
        fh.cond(x > 0, lambda: leaked.append(x + 1), lambda: None)
        return leaked[0]

    with pytest.raises(FailedPreconditionError, match="Return the tensor from if_true"):
        fh.function(f)(fh.asarray(1))


def test_the_deepest_nesting_runs_and_one_more_is_refused(device):
    def nested(x, depth):
        return fh.cond(x > 0, lambda: nested(x, depth - 1), lambda: x) if depth else x + 1

    assert int(fh.function(nested)(fh.asarray(1), MAX_GRAPH_DEPTH)) == 2
    with pytest.raises(LimitExceededError, match=f"at most {MAX_GRAPH_DEPTH} deep"):
        fh.function(nested)(fh.asarray(1), MAX_GRAPH_DEPTH + 1)


def test_cancel_stops_an_endless_loop(session, cluster):
    laps = fh.Variable(0, device=W0, shared_name="laps")

    def lap(x):
        laps.assign_add(1)
        return x

    result = fh.while_loop(lambda x: x > 0, lap, fh.ones((), device=W0))
    with fh.connect(cluster):
        seen = fh.Variable(0, device=W0, shared_name="laps")
        wait_until(lambda seen=seen: int(seen) > 100)
    session.cancel()
    with pytest.raises(CancelledError, match="while it ran"):
        result.numpy()
    assert int(laps) == int(laps) > 100
    laps.delete()


def test_cancel_stops_an_endless_loop_that_spans_workers(session):
    laps = fh.Variable(0, device=PS)
    errors = []

    def lap(x):
        laps.assign_add(1)
        return x.to_device(W1)

    def run():
        with pytest.raises(CancelledError) as caught:
            fh.while_loop(lambda x: x > 0, lap, fh.ones((), device=W0))
        errors.append(caught.type)

    thread = threading.Thread(target=run)
    thread.start()
    wait_until(lambda: int(laps) > 2)
    session.cancel()
    thread.join()
    assert errors == [CancelledError]
