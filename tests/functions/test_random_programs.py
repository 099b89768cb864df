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


@pytest.mark.parametrize(("seed", "shape"), [(0, (4, 3)), (1, (4, 3)), (2, (4, 3)), (3, LARGE)])
def test_every_setting(session, seed, shape):
    check(seed, shape, SETTINGS)


@pytest.mark.parametrize("seed", range(10, 26))
def test_all_passes_together(session, seed):
    check(seed, LARGE if seed % 4 == 0 else (4, 3), SETTINGS[:1])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 160))
def test_many_more(session, seed):
    check(seed, LARGE if seed % 3 == 0 else (4, 3), SETTINGS)
