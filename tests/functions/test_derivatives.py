"""Tapes and forward mode, around functions and inside them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import farhand as fh
from farhand.errors import UnsupportedError
from tests.support import PS, W0, W1

X = np.array([0.3, -0.7, 1.1])
W = np.random.default_rng(0).standard_normal((3, 3))


def plain(x, w):
    y = fh.tanh(x @ w)
    y[0] = y[1] * x[2]
    return fh.sum(y * x)


def branching(x, w):
    first = fh.cond(x[0] > 0, lambda: fh.sin(x @ w), lambda: x)
    return fh.sum(first * fh.cond(x[1] > 0, lambda: x, lambda: fh.exp(first)))


def looping(x, w):
    def step(i, y):
        return i + 1, fh.cond(i == 1, lambda: y * x, lambda: fh.tanh(y @ w))

    return fh.sum(fh.while_loop(lambda i, y: i < 3, step, (0, x))[1] ** 2)


def never_looping(x, w):
    return fh.sum(fh.while_loop(lambda y: y[0] > 9, lambda y: y @ w, x) ** 2)


programs = pytest.mark.parametrize("f", [plain, branching, looping, never_looping])


@programs
def test_both_modes_through_a_function_to_second_order(f):
    fh.check_gradients(fh.function(f), (X, W), order=2)


@programs
@pytest.mark.parametrize(
    "derive",
    [
        lambda f: fh.grad(f, (0, 1)),
        lambda f: lambda x, w: fh.jvp(f, (x, w), (X, W.T)),
        lambda f: lambda x, w: fh.jvp(fh.grad(f), (x, w), (X, W.T)),
        lambda f: fh.grad(lambda x, w: fh.sum(fh.grad(f)(x, w) ** 2), (0, 1)),
        lambda f: fh.grad(lambda x, w: fh.jvp(f, (x, w), (X, W.T))[1], (0, 1)),
    ],
    ids=["reverse", "forward", "forward over reverse", "reverse twice", "reverse over forward"],
)
def test_derivatives_inside_a_function_match_those_outside(device, f, derive):
    x, w = fh.asarray(X), fh.asarray(W)
    inside, outside = fh.fetch([fh.function(derive(f))(x, w), derive(f)(x, w)])
    for actual, expected in zip(inside, outside, strict=True):
        assert_allclose(actual, expected, rtol=1e-10, atol=1e-12)


def test_the_gradient_of_a_loop_stays_on_the_worker(session):
    x, w = fh.asarray(X, device=W0), fh.Variable(W, device=W0)
    f = fh.function(lambda x: fh.grad(looping, 1)(x, w))
    before = session.stats(W0).ops_executed
    gradient = f(x)
    assert session.stats(W0).ops_executed == before + 1
    assert_allclose(gradient.numpy(), fh.grad(looping, 1)(X, W).numpy())


def test_a_tape_sees_captures_and_variables_as_they_were_read(device):
    v, captured = fh.Variable(2.0), fh.asarray(5.0)

    @fh.function
    def f(x):
        y = x * v * captured
        v.assign(3.0)
        return y * v

    x = fh.asarray(7.0)
    with fh.GradientTape() as tape:
        tape.watch([x, captured])
        y = f(x)
    assert fh.fetch(tape.gradient(y, [x, captured, v])) == [30, 42, 35 * (2 + 3)]


def test_rows_of_a_variable_in_a_loop(device):
    table = fh.Variable([1.0, 2.0, 3.0])

    def product():
        return fh.while_loop(lambda i, p: i < 2, lambda i, p: (i + 1, p * table[i]), (0, 1.0))[1]

    def gradient():
        with fh.GradientTape() as tape:
            p = product()
        return tape.gradient(p, table)

    assert gradient().tolist() == fh.function(gradient)().tolist() == [2, 1, 0]


def test_a_derivative_sees_the_same_random_numbers_and_repeats_no_update(device):
    laps = fh.Variable(0)

    def noisy(x):
        def step(i, y):
            laps.assign_add(1)
            return i + 1, y * fh.random.normal()

        return fh.while_loop(lambda i, y: i < 3, step, (0, x))[1]

    value, gradient = fh.function(fh.value_and_grad(noisy))(np.float64(2))
    assert_allclose(float(value), 2 * float(gradient))
    assert int(laps) == 3


def test_a_loop_that_reads_what_it_updates_needs_the_tape_outside():
    v = fh.Variable(1.0)

    def f(x):
        def step(i, y):
            v.assign_add(1)
            return i + 1, y * v

        return fh.while_loop(lambda i, y: i < 2, step, (0, x))[1]

    with pytest.raises(UnsupportedError, match="put the tape around the call"):
        fh.function(fh.grad(f))(np.float64(1))
    assert float(fh.grad(fh.function(f))(1.0)) == 2 * 3


@pytest.mark.parametrize("shape", [(3,), (None,)])
def test_custom_gradients_and_stop_gradient_survive_tracing(device, shape):
    @fh.custom_gradient
    def square(x):
        slope = 3 * x
        return x * x + fh.zeros(()), lambda g: g * slope

    def f(x):
        return fh.sum(square(x) + fh.stop_gradient(x) * 100)

    signature = [fh.TensorSpec(shape, fh.float64)]
    traced = fh.function(f, signature)
    assert_allclose(fh.grad(traced)(X).numpy(), 3 * X)
    assert_allclose(fh.function(fh.grad(traced), signature)(X).numpy(), 3 * X)
    assert_allclose(fh.jvp(traced, (X,), (np.ones(3),))[1].numpy(), 3 * X.sum())


def test_a_backward_function_that_cannot_be_traced_matters_only_when_used():
    @fh.custom_gradient
    def nosy(x):
        return x * 2, lambda g: g * float(g)

    traced = fh.function(nosy)
    assert float(traced(np.float64(1))) == 2
    with pytest.raises(ValueError, match="has no value while"):
        fh.grad(traced)(1.0)


@pytest.mark.parametrize("inside", [True, False])
def test_gradients_cross_workers(session, inside):
    first, second = fh.Variable(W, device=PS), fh.Variable(W.T, device=W1)

    def loss(x):
        hidden = fh.tanh(x @ first)
        with fh.device(W1):
            return fh.sum((hidden @ second) ** 2)

    def gradients(f, x):
        with fh.GradientTape() as tape:
            y = f(x)
        return tape.gradient(y, [first, second])

    x = fh.asarray(X, device=W0)
    traced = fh.function(gradients)(loss, x) if inside else gradients(fh.function(loss), x)
    for actual, expected in zip(traced, gradients(loss, x), strict=True):
        assert actual.device == expected.device
        assert_allclose(actual.numpy(), expected.numpy())


def taped_gradient(f, x):
    with fh.GradientTape() as tape:
        tape.watch(x)
        y = f(x, tape)
    return tape.gradient(y, x)


BODIES = {
    "branch": lambda f, x: fh.cond(fh.sum(x) > 0, lambda: f(x), lambda: (x, x)),
    "loop": lambda f, x: fh.while_loop(
        lambda i, *_: i < 1, lambda i, y, _: (i + 1, *f(y)), (0, x, x)
    )[1:],
    "function": lambda f, x: fh.function(f)(x),
}


@pytest.mark.parametrize("body", BODIES)
def test_a_result_that_the_loss_ignores_has_no_part_in_the_gradient(device, body):
    v = fh.Variable(0.0)

    @fh.function
    def gradients(x):
        with fh.GradientTape() as tape:
            tape.watch(x)
            y, _ = BODIES[body](lambda x: (7 * x, fh.sqrt(x * v)), x)
        return tape.gradient(y, [x, v])

    for_x, for_v = gradients(fh.asarray([0.0, 9.0]))
    assert (for_x.tolist(), for_v) == ([7, 7], None)


@pytest.mark.parametrize("wrap", [lambda f: f, fh.function])
@pytest.mark.parametrize("body", BODIES)
def test_stop_recording_holds_in_a_traced_body(device, body, wrap):
    def f(x, tape):
        def scaled(y):
            with tape.stop_recording():
                scale = y * y
            return scale * y, y

        return BODIES[body](scaled, x)[0]

    assert float(wrap(lambda x: taped_gradient(f, x))(fh.asarray(5.0))) == 25


def test_a_traced_body_does_not_mislead_tapes_from_outside():
    def stopping(x, tape):
        def scaled():
            with tape.stop_recording():
                return x * x

        return x * fh.cond(x > 0, scaled, lambda: x)

    x, first = fh.asarray(5.0), fh.function(lambda x: taped_gradient(stopping, x))
    assert float(first(x)) == 25
    with pytest.raises(fh.errors.UnsupportedError, match="stop_gradient"):
        fh.grad(first)(x)
    with fh.GradientTape() as tape, pytest.raises(fh.errors.UnsupportedError, match="outside"):
        fh.function(lambda y: tape.watch(y) or y * y)(x)


def test_a_tensor_that_arrives_twice_is_one_to_a_tape(device):
    def f(query, key):
        return taped_gradient(lambda query, _: query * key, query)

    x, traced = fh.asarray(7.0), fh.function(f)
    assert [float(traced(x, key)) for key in (x, x.copy(), x)] == [14, 7, 14]
    capturing = fh.function(lambda query: f(query, x))
    assert [float(capturing(query)) for query in (x, x.copy(), x)] == [14, 7, 14]
    with pytest.raises(fh.errors.UnsupportedError, match="reaches it twice"):
        traced.trace(x, x)(x, x)


def test_a_taped_loop_sees_its_updates_through_a_shared_variables_other_name(session):
    reader, writer = (fh.Variable(0.0, shared_name="clock", device=W0) for _ in range(2))

    def step(i, total):
        writer.assign_add(10)
        return i + 1, total + reader

    @fh.function
    def run(x):
        with fh.GradientTape():
            return fh.while_loop(lambda i, total: i < 2, step, (0, x))[1]

    assert float(run(fh.asarray(0.0))) == 30
    writer.delete()
