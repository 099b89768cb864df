"""Random traced programs on any mesh, whose steps are unrolled and reordered, beside eager ones."""

import numpy as np
import pytest

import farhand as fh
from tests.marks import slow
from tests.sharding.support import any_mesh, anyhow, check

SIZE = 5


def statement(rng, values, variables, depth=0):
    """Returns a new matrix. On the way it may change a variable."""
    x, y = (values[i] for i in rng.integers(len(values), size=2))
    v, seed = variables[rng.integers(len(variables))], rng.integers(1 << 30)

    def inner(*more, salt=0):
        own, known = np.random.default_rng(seed + salt), [*values[-2:], *more]
        for _ in range(2):
            known.append(statement(own, known, variables, depth + 1))
        return known[-1]

    match rng.integers(8 if depth > 1 else 12):
        case 0:
            return fh.tanh(x @ v)
        case 1:
            return fh.tanh(x.T @ y)
        case 2:
            return x - fh.mean(y, axis=0)
        case 3:
            v.assign(fh.tanh(x + v))
            return y.T + 0
        case 4:
            v.assign_sub(fh.grad(lambda v: fh.mean(fh.tanh(x @ v)))(v))
            return v * 1
        case 5:
            return v[fh.asarray(rng.integers(SIZE, size=SIZE))] + x
        case 6:
            return x * fh.mean(y[y > 0.123] * 0 + 1) if rng.random() < 0.3 else fh.cos(x)
        case 7:
            return x + fh.asarray(rng.normal(size=SIZE))
        case 8:
            flag = fh.sum(x) > 0.123 if rng.random() < 0.5 else fh.asarray(rng.integers(2)) > 0
            return fh.cond(flag, lambda: inner(x), lambda: y if seed % 2 else inner(y, salt=1))
        case 9:
            count = int(rng.integers(3))
            stop = fh.asarray(count) if seed % 2 else fh.astype(fh.max(x) * 0 + count, fh.int64)
            start = fh.asarray(0), x
            return fh.while_loop(lambda n, _: n < stop, lambda n, z: (n + 1, inner(z)), start)[1]
        case 10:
            return scanned(x, y)
    return fh.grad(lambda x: fh.mean(scanned(x, y) ** 2))(x)


def scanned(x, y):
    return fh.scan(lambda h, row: (fh.tanh(h @ x + row), h * 2), y[0], y)[1]


@pytest.mark.parametrize("seed", [1, 2, 3, *map(slow, range(4, 24))])
def test_a_traced_program_gives_what_eager_code_does(session, seed):
    rng = np.random.default_rng(seed)
    arrays, mesh = rng.normal(size=(4, SIZE, SIZE)), any_mesh(session, rng)

    def run(wrap, place):
        x, y, *others = map(place, arrays)
        variables = list(map(fh.Variable, others))

        @wrap
        def program(*given):
            own, values = np.random.default_rng(seed), list(given)
            for _ in range(7):
                values.append(fh.nan_to_num(statement(own, values, variables)))
            return values[-3:]

        return [*program(*program(x, y)[:2]), *variables]

    with fh.device("/job:localhost"):
        expected = [x.numpy() for x in run(lambda f: f, fh.asarray)]
    with mesh:
        found = run(fh.function, lambda x: anyhow(mesh, x, rng))
    for x, array in zip(found, expected, strict=True):
        check(x, array, atol=1e-9)
