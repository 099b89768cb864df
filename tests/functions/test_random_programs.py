"""Seeded random programs give the same results eagerly, traced, and with any pass on or off."""

import random

import numpy as np
import pytest

import farhand as fh
from farhand.graphs import PASSES
from tests.support import W0, W1

SETTINGS = [
    {},
    dict.fromkeys(PASSES, False),
    *({name: False} for name in PASSES),
    *({other: other == name for other in PASSES} for name in PASSES),
]
SPECIAL = [np.nan, np.inf, -np.inf, -0.0, 0.0]


def written(x, y):
    z = x.copy()
    z[1:] = y[:-1]
    z *= 0.5
    return z


def looped(x, y):
    return fh.while_loop(lambda i, z: i < 2, lambda i, z: (i + 1, z * 1 + fh.sin(y)), (0, x))[1]


STEPS = [
    lambda x, y: x + y,
    lambda x, y: (x - y) * (x - y),
    lambda x, y: fh.tanh(x * y + 1) - x,
    lambda x, y: fh.where(x > y, x, -y),
    lambda x, y: fh.maximum(x, y) / 1,
    lambda x, y: 1 * fh.negative(-x) - 0,
    lambda x, y: x + 0,
    lambda x, y: x * 0,
    lambda x, y: x.T.T + y[0],
    lambda x, y: fh.flip(x, axis=0) * 2,
    lambda x, y: x * (fh.exp(fh.arange(x.shape[1]) / 8) + 1),
    lambda x, y: x * fh.asarray(1.0) + fh.nn.relu(y) ** 2,
    lambda x, y: fh.astype(fh.astype(x, fh.float32), fh.float64),
    lambda x, y: x + fh.random.normal(x.shape),
    lambda x, y: x - fh.max(y, axis=1, keepdims=True),
    lambda x, y: fh.cond(x[-1, -1] > y[-1, -1], lambda: x + 1, lambda: y * x),
    lambda x, y: fh.grad(lambda x: fh.sum(fh.sin(x) * y))(x),
    written,
    looped,
]


def program(seed, variables, x, y):
    """The same seed takes the same steps."""
    chance = random.Random(seed)
    values = [x, y]
    for _ in range(16):
        a, b = chance.choice(values[-3:]), chance.choice(values)
        variable, roll = chance.choice(variables), chance.random()
        with fh.device(chance.choice([None, None, None, W0, W1])):
            if roll < 0.2:
                chance.choice([variable.assign, variable.assign_add, variable.assign_sub])(a)
            else:
                values.append(chance.choice(STEPS)(a, variable.read() if roll < 0.4 else b))
    return [values[-1], *chance.sample(values, 2)]


def run(seed, shape, wrap):
    rng = np.random.default_rng(seed)
    arrays = rng.standard_normal((4, *shape))
    arrays[0].flat[: len(SPECIAL)] = SPECIAL
    x, y = fh.asarray(arrays[0], device=W0), fh.asarray(arrays[1], device=(W0, W1)[seed % 2])
    variables = [fh.Variable(arrays[2], device=W0), fh.Variable(arrays[3], device=W1)]
    fh.random.seed(seed)
    f = wrap(lambda x, y: program(seed, variables, x, y))
    results = [*f(x, y), *f(x, y), *variables, x, y]
    return np.stack(fh.fetch(results))


def check(seed, shape, settings):
    expected = run(seed, shape, lambda f: f)
    for passes in settings:
        actual = run(seed, shape, lambda f, passes=passes: fh.function(f, passes=passes))
        np.testing.assert_array_equal(actual, expected, err_msg=str(passes))
        assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all(), passes


LARGE = (4500, 8)  # so that fusion has several blocks


@pytest.mark.parametrize(("seed", "shape"), [(0, (4, 3)), (1, (4, 3)), (3, LARGE)])
def test_every_setting(session, seed, shape):
    check(seed, shape, SETTINGS)


@pytest.mark.parametrize("seed", range(10, 26))
@pytest.mark.sampled
def test_all_passes_together(session, seed):
    check(seed, LARGE if seed % 4 == 0 else (4, 3), SETTINGS[:1])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 130))
def test_many_more(session, seed):
    check(seed, LARGE if seed % 3 == 0 else (4, 3), SETTINGS)


# Nested programs. Eagerly, their branches and loops are Python's own, so nothing is traced.


def python_cond(predicate, if_true, if_false):
    return if_true() if predicate else if_false()


def python_loop(condition, body, carried):
    while condition(*carried):
        carried = body(*carried)
    return carried


class World:
    """The state that a program uses, and the constructs that it is run with."""

    def __init__(self, rng, is_traced):
        self.cond, self.loop = (fh.cond, fh.while_loop) if is_traced else (python_cond, python_loop)
        self.function = fh.function if is_traced else lambda f: f
        self.w = fh.Variable(rng.standard_normal(3), device=W0)
        self.total = fh.Variable(np.zeros(3), device=(W0, W1)[rng.integers(2)])
        self.optimizer = fh.optim.SGD(0.1, 0.5)
        self.scale, self.table, self.is_training = 0.5, rng.standard_normal(3), True


def updated(world, x, y):
    world.total.assign_add(fh.stop_gradient(x))
    return y, x


SMOOTH = [
    lambda world, x, y: (fh.sin(x) * y, x),
    lambda world, x, y: (fh.tanh(x + y), y * world.scale),
    lambda world, x, y: (x, fh.tanh(x * world.w) + world.table),
    lambda world, x, y: (x + y if world.is_training else x - y, y),
    lambda world, x, y: (x * fh.stop_gradient(fh.cos(y)), y),
    lambda world, x, y: (written(x, y), y),
    lambda world, x, y: (x, x),
    updated,
]


def block(chance, depth):
    """Returns a random function of a world and two tensors, which gives two tensors."""
    parts = [
        chance.choice(NESTED)(chance, depth - 1)
        if depth and chance.random() < 0.5
        else chance.choice(SMOOTH)
        for _ in range(chance.randint(1, 3))
    ]

    def run(world, x, y):
        for part in parts:
            x, y = part(world, x, y)
        return x, y

    return run


def branching(chance, depth):
    first, second = block(chance, depth), block(chance, depth)
    return (
        lambda world, x, y: world.cond(
            x[0] > y[1],
            lambda: (
                *first(world, x, y),
                fh.sqrt(x * 0),
            ),  # which nothing uses, with no finite slope
            lambda: (*second(world, x, y), y),
        )[:2]
    )


def looping(chance, depth):
    body, count = block(chance, depth), chance.randint(0, 3)
    return lambda world, x, y: world.loop(
        lambda i, x, y, _: (i < count) & (x[0] < 2),
        lambda i, x, y, _: (i + 1, *body(world, x, y), fh.sqrt(y * 0)),
        (0, x, y, x),
    )[1:3]


def calling(chance, depth):
    body = block(chance, depth)
    return lambda world, x, y: world.function(lambda x, y: body(world, x, y))(x, y)


def differentiating(chance, depth):
    body = block(chance, depth)

    def run(world, x, y):
        slope = fh.grad(lambda x: fh.sum(fh.multiply(*body(world, x, y))))(x)
        return fh.tanh(slope), y

    return run


NESTED = [branching, branching, looping, looping, calling, differentiating]


def train(seed, is_traced):
    chance, rng = random.Random(seed), np.random.default_rng(seed)
    world, model = World(rng, is_traced), block(chance, 2)
    is_tape_inside = chance.random() < 0.7

    def step(x, y):
        with fh.GradientTape() as tape:
            tape.watch([x, y])
            loss = fh.sum(fh.multiply(*forward(world, x, y)))
        gradients = tape.gradient(loss, [x, y, world.w], unconnected_gradients="zero")
        world.optimizer.apply(gradients[2], world.w)
        return [loss * fh.ones(3), *gradients]

    forward = model if is_tape_inside else world.function(model)
    run = world.function(step) if is_tape_inside else step
    changes = [
        lambda: setattr(world.optimizer, "learning_rate", 0.05),
        lambda: setattr(world, "scale", -1.5),
        lambda: setattr(world, "is_training", False),
        lambda: world.table.fill(0.25),
    ]
    results = []
    for change in chance.sample(changes, 3):
        x, y = (fh.asarray(row, device=W0) for row in rng.standard_normal((2, 3)))
        results += run(x, x if chance.random() < 0.3 else y)
        change()
    return np.stack(fh.fetch([*results, world.w, world.total]))


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 200))]
)
@pytest.mark.sampled
def test_nested_programs_have_their_eager_values_and_gradients(session, seed):
    expected = train(seed, is_traced=False)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(train(seed, is_traced=True), expected, rtol=1e-9, atol=1e-12)
