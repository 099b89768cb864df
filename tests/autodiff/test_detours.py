"""No term of a derivative is lost to a conversion, a variable or another thread."""

import asyncio
import contextvars
import math
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import farhand as fh

MODES = {
    "reverse": lambda f, x: fh.grad(f)(x),
    "forward": lambda f, x: fh.stack([fh.jvp(f, (x,), (v,))[1] for v in np.eye(2)]),
}


@pytest.fixture(params=MODES)
def gradient(request):
    return lambda f, make=fh.asarray: MODES[request.param](f, make([3.0, 4.0])).tolist()


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def squares(x):
    return fh.sum(x * x)


CONVERSIONS = {
    "float": lambda x: float(x[0]),
    "complex": lambda x: complex(x[0]).real,
    "math": lambda x: math.sqrt(squares(x)),
    "asarray": lambda x: np.asarray(x),
    "array of elements": lambda x: np.array([x[0], x[1]]),
    "dlpack": lambda x: np.from_dlpack(x),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "fallback": lambda x: np.apply_along_axis(np.sort, 0, x),
    "out": lambda x: np.add(x, 1, out=np.zeros(2)),
    "scipy": lambda x: pytest.importorskip("scipy.linalg").norm(x),
    "float in a thread": lambda x: in_a_thread(float, x[0]),
}


@pytest.mark.parametrize("make", [fh.asarray, fh.Variable])
@pytest.mark.parametrize("name", CONVERSIONS)
def test_implicit_conversions_raise(name, make, gradient):
    with pytest.raises(fh.errors.UnsupportedError, match="no derivative"):
        gradient(lambda x: fh.sum(x * CONVERSIONS[name](x)), make)


def test_deliberate_reads_and_whole_numbers_stay(gradient):
    def function(x):
        y = squares(x) + 0.5
        assert y.item() == y.numpy() == y.tolist() == fh.fetch(y) == 25.5
        assert str(y) == f"{y:.1f}" == "%.1f" % y == "25.5"  # noqa: UP031
        assert "25.5" in repr(y)
        assert int(y) == math.floor(y) == math.ceil(y) - 1 == np.asarray(y, int) == 25
        assert y > 0 and round(y) == 26
        assert float(fh.stop_gradient(y)) == 25.5
        return y

    assert gradient(function) == [6, 8]


def test_conversions_are_free_while_a_tape_does_not_record():
    v = fh.Variable(3.0)
    with fh.GradientTape() as tape:
        y = v * v
        with tape.stop_recording():
            assert float(y) == 9
        assert float(fh.ones(())) == 1
    assert float(y) == 9
    assert float(tape.gradient(y, v)) == 6


def test_a_custom_gradient_may_convert_its_arguments_but_nothing_else(gradient):
    @fh.custom_gradient
    def on_host(x):
        return fh.asarray(np.sum(np.asarray(x) ** 2)), lambda g: 2 * g * x

    def through_a_closure(x):
        return fh.custom_gradient(lambda y: (y * float(x[0]), lambda g: g))(x[1])

    assert gradient(on_host) == [6, 8]
    with pytest.raises(ValueError, match="not among its positional arguments"):
        gradient(through_a_closure)


def test_the_edges_of_a_histogram_are_no_constants(gradient):
    assert gradient(lambda x: squares(x) + fh.histogram(x)[0].sum()) == [6, 8]
    with pytest.raises(NotImplementedError, match="pass a range"):
        gradient(lambda x: fh.histogram(x, density=True)[0].sum())


WRITES = {
    "assign": lambda v, y: v.assign(y),
    "add": lambda v, y: v.assign_add(y),
    "multiply": lambda v, y: v.__imul__(y),
    "element": lambda v, y: v.__setitem__(0, y) or v,
    "rows": lambda v, y: v.scatter_add([0], y),
    "then a constant": lambda v, y: v.assign(y).assign_add(1),
    "creation": lambda v, y: fh.Variable(y[None]),
    "another variable": lambda v, y: v.assign(fh.Variable(y)),
    "optimiser": lambda v, y: fh.optim.Adam().apply(y[None], v) or v,
    "function": lambda v, y: fh.function(lambda y: v.assign(y).read())(y),
    "thread": lambda v, y: in_a_thread(v.assign_add, y),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_path_through_a_variable_is_refused(name, gradient):
    v = fh.Variable([1.0])
    with pytest.raises(fh.errors.UnsupportedError, match="through a variable"):
        gradient(lambda x: squares(x) + WRITES[name](v, squares(x))[0])


def test_a_path_through_a_variable_that_a_traced_branch_writes_is_refused():
    v = fh.Variable(1.0)

    def function(x):
        fh.cond(x > 0, lambda: v.assign(x * x).read(), lambda: x)
        return x + v

    with pytest.raises(NotImplementedError, match="through a variable"):
        fh.function(fh.grad(function))(fh.asarray(3.0))


def test_a_variable_off_the_path_or_overwritten_is_harmless(gradient):
    mean = fh.Variable(0.0)

    def function(x):
        for _ in range(2):
            mean.assign(0.9 * mean + 0.1 * x.mean())
        mean.assign(fh.stop_gradient(x[0]))
        return squares(x) * mean

    assert gradient(function) == [18, 24]


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_persistent_tape_can_train_within_its_block(by_hand):
    a, b, rate = fh.Variable(1.0), fh.Variable(2.0), fh.Variable(0.1)
    optimizer = fh.optim.SGD(rate, momentum=1e-12)
    with fh.GradientTape(persistent=True) as tape:
        for v, other in [(a, b), (b, a)] * 2:
            gradient = tape.gradient(fh.square(a * b), v)
            assert_allclose(gradient.item(), 2 * v.item() * other.item() ** 2)
            if by_hand:
                v.assign_sub(rate * gradient)
            else:
                optimizer.apply(gradient, v)
        with pytest.raises(NotImplementedError, match="through a variable"):
            tape.gradient(a * b, rate)


def with_own_rule(x):
    return fh.custom_gradient(lambda x: (squares(x), lambda g: 2 * g * x))(x)


def under_a_scope(x):
    with fh.device(x.device):
        return squares(x)


@pytest.mark.parametrize(
    "work",
    [squares, under_a_scope, with_own_rule, fh.function(squares), lambda x: fh.grad(squares)(x)[0]],
)
def test_a_path_through_another_thread_is_refused(work, gradient):
    with pytest.raises(fh.errors.UnsupportedError, match="another thread"):
        gradient(lambda x: squares(x) + in_a_thread(work, x))


def test_a_variable_that_only_another_thread_reads_is_not_left_out():
    v = fh.Variable([3.0, 4.0])
    with fh.GradientTape() as tape:
        y = in_a_thread(squares, v)
    with pytest.raises(NotImplementedError, match="another thread"):
        tape.gradient(y, v)


def test_a_thread_that_is_given_the_context_is_followed(gradient):
    assert gradient(lambda x: in_a_thread(contextvars.copy_context().run, squares, x)) == [6, 8]


def test_a_path_through_an_older_coroutine_is_refused():
    async def serve(requests):
        return squares(await requests.get())

    async def main():
        x, requests = fh.Variable([3.0, 4.0]), asyncio.Queue()
        server = asyncio.create_task(serve(requests))
        with fh.GradientTape() as tape:
            requests.put_nowait(x + 0)
            y = await server
        tape.gradient(y, x)

    with pytest.raises(NotImplementedError, match="another thread or coroutine"):
        asyncio.run(main())


def test_threads_can_train_and_monitor_the_same_variable():
    v, both_open = fh.Variable([3.0, 4.0]), threading.Barrier(2, timeout=30)

    def step():
        with fh.GradientTape() as tape:
            y = squares(v)
        v.assign_sub(tape.gradient(y, v) / 4)
        return float(y), np.asarray(v).tolist()

    def slow_step():
        with fh.GradientTape() as tape:
            both_open.wait()
            both_open.wait()
            y = squares(v)
        return tape.gradient(y, v).tolist()

    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(slow_step)
        both_open.wait()
        assert step() == (25, [1.5, 2])
        both_open.wait()
        assert slow.result() == [3, 4]
