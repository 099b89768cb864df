"""Programs that write through views, differentiated in every way and on every kind of device.

Each program runs on NumPy too, where a tiny imaginary step gives its derivative to full precision.
"""

import functools
import math
import random

import numpy as np
import pytest

import farhand as fh
from tests.marks import slow
from tests.support import W0, W1

SEEDS = pytest.mark.parametrize("seeds", [range(4), slow(range(4, 30))], ids=["few", "many"])
STEP = 1e-30
X, OTHER, DIRECTION = np.random.default_rng(0).uniform(0.5, 1.0, (3, 3, 4))


def close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-9, atol=1e-11)


def some_view(rng, x):
    start = rng.randrange(len(x))
    views = [x.T, x[::-1], x[start:], x[..., ::2], x[start] if x.ndim > 1 else x[None]]
    return rng.choice(views)


def scribble(seed, x):
    """Takes views of a copy of `x`, and mixes reads with writes. Returns a scalar."""
    rng, xp = random.Random(seed), x.__array_namespace__()
    arrays = [x.copy()]
    arrays.append(arrays[0].reshape(2, 6))
    total = 0.0
    for _ in range(10):
        target, source = rng.choice(arrays), rng.choice(arrays)
        match rng.randrange(9):
            case 0 | 1 | 2:
                arrays.append(some_view(rng, target))
            case 3:
                target *= xp.sin(target)
            case 4:
                target += xp.mean(source * source)
            case 5:
                target[rng.randrange(len(target))] = xp.cos(xp.sum(source))
            case 6:
                target[...] = target[::-1]
            case 7:
                target[[0, 0, -1]] *= xp.mean(source)
            case 8:
                total = total + xp.sum(xp.tanh(source))
    for array in arrays:
        weights = np.arange(1.0, 1 + math.prod(array.shape)).reshape(array.shape)
        total = total + xp.sum(xp.sin(array) * weights)
    return total


def programs(seeds):
    return [functools.partial(scribble, seed) for seed in seeds]


def true_gradient(function, x):
    steps = 1j * STEP * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([function(x + step).imag / STEP for step in steps], x.shape)


def taped(function, x):
    with fh.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return y, tape.gradient(y, x)


def tape_in_a_function(function, x):
    return fh.function(lambda x: taped(function, x))(x)


def tape_around_a_function(function, x):
    return taped(fh.function(function), x)


def tape_on_a_variable(function, x):
    return taped(lambda v: function(v.read()), fh.Variable(x))


def tape_over_two_workers(function, x):
    def elsewhere(x):
        with fh.device(W1):
            return function(x)

    return taped(elsewhere, x)


def tape_through_a_loop(function, x):
    def looped(x):
        return fh.while_loop(
            lambda i, y: i < 2, lambda i, y: (i + 1, y + function(x) / 2), (0, 0.0)
        )[1]

    return tape_in_a_function(looped, x)


@pytest.mark.parametrize(
    "differentiate",
    [
        taped,
        tape_in_a_function,
        tape_around_a_function,
        tape_on_a_variable,
        tape_over_two_workers,
        tape_through_a_loop,
    ],
)
@SEEDS
def test_reverse_mode(session, differentiate, seeds):
    for program in programs(seeds):
        x = fh.asarray(X, device=W0)
        value, gradient = differentiate(program, x)
        close(value, program(X))
        close(gradient, true_gradient(program, X))
        close(x, X)


@pytest.mark.parametrize("wrap", [lambda f: f, fh.function], ids=["eager", "traced"])
@SEEDS
def test_forward_mode(session, wrap, seeds):
    for program in programs(seeds):
        along = wrap(lambda x, f=program: fh.jvp(f, (x,), (DIRECTION,))[1])
        expected = program(X + 1j * STEP * DIRECTION).imag / STEP
        close(along(fh.asarray(X, device=W0)), expected)


@SEEDS
def test_second_order(session, seeds):
    for program in programs(seeds):
        fh.check_gradients(program, (fh.asarray(X, device=W0),))


@pytest.mark.parametrize("differentiate", [taped, tape_in_a_function, tape_around_a_function])
@SEEDS
def test_on_a_parallel_device(session, differentiate, seeds):
    pair = fh.ParallelDevice([W0, W1])
    for program in programs(seeds):
        _, gradients = differentiate(program, pair.pack([X, OTHER]))
        for x, gradient in zip([X, OTHER], pair.unpack(gradients), strict=True):
            close(gradient, true_gradient(program, x))


def test_writes_after_the_block_do_not_reach_the_backward_pass(session):
    x = fh.asarray(X, device=W0)
    with fh.GradientTape(persistent=True) as tape:
        tape.watch(x)
        row, hidden = x[1], fh.exp(x.T)
        y = fh.sum(hidden[:, 1] * row)
    expected = true_gradient(lambda x: np.sum(np.exp(x[1]) * x[1]), X)
    for written in (hidden[::2], row, x.T):
        written *= 0
        close(tape.gradient(y, x), expected)


@pytest.mark.parametrize("was_written", [False, True])
@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_a_view_from_before_the_watch_is_part_of_its_parent(session, mode, was_written):
    x = fh.asarray(X, device=W0)
    column = x.T[1]
    if was_written:
        x += 0
    expected = true_gradient(lambda x: np.sum(x.T[1] ** 2) + np.sum(x), X)
    if mode == "reverse":
        close(taped(lambda x: fh.sum(column**2) + fh.sum(x), x)[1], expected)
    else:
        with fh.ForwardAccumulator(x, DIRECTION) as accumulator:
            y = fh.sum(column**2) + fh.sum(x)
        close(accumulator.jvp(y), np.sum(expected * DIRECTION))


def test_parameters_that_are_views_of_one_flat_vector(session):
    def loss(xp, w, b):
        return xp.sum(xp.tanh(X @ w + b) ** 2)

    def split(flat):
        return flat[:8].reshape(4, 2), flat[8:]

    expected = np.linspace(-1, 1, 10)
    flat = fh.asarray(expected, device=W0)
    parameters = split(flat)
    for _ in range(3):
        with fh.GradientTape() as tape:
            tape.watch(parameters)
            y = loss(fh, *parameters)
        for parameter, gradient in zip(parameters, tape.gradient(y, parameters), strict=True):
            parameter -= 0.1 * gradient
        expected = expected - 0.1 * true_gradient(lambda x: loss(np, *split(x)), expected)
    close(flat, expected)


def test_a_view_from_before_the_tape_sees_a_watched_value_written_to_its_parent(session):
    buffer = fh.zeros((2, 3, 4), device=W1)
    column = buffer[..., 2]
    for scale in (1.0, 2.0):
        x = fh.asarray(scale * X, device=W0)
        with fh.GradientTape() as tape:
            tape.watch(x)
            buffer[1] = x * x
            y = fh.sum(column)
        close(tape.gradient(y, x), true_gradient(lambda x: np.sum(x[:, 2] ** 2), scale * X))


def test_the_parts_of_a_complex_tensor(session):
    def loss(x):
        z = fh.astype(x, fh.complex128)
        z.imag[1:] = x[:-1] ** 2
        z.real[:, 0] *= z.imag[:, 1]
        return fh.sum(fh.abs(z * z + 1))

    fh.check_gradients(loss, (fh.asarray(X, device=W0),))
