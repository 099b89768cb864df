"""Tapes, forward mode, variables, optimisers and traced functions give one device's results."""

from pathlib import Path

import numpy as np
import pytest

import farhand as fh
from tests.sharding.support import any_mesh, anyhow, check

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((7, 6)), RNG.standard_normal((6, 5))
CLOSE = {"rtol": 1e-9, "atol": 1e-12}


def loss(x, w):
    hidden = fh.tanh(x[1:] @ w - fh.roll(x[:-1, :5], 1, 0))
    hidden[2] = fh.diff(x, axis=0)[::-1][0, 1:]
    padded = fh.concat([fh.pad(hidden, 1).reshape(-1), fh.linalg.diagonal(x)])
    return fh.mean(padded**2) + fh.max(x.T) + fh.sum(fh.mean(x, axis=0) ** 3)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sampled
def test_both_modes_and_a_trace(session, seed):
    def all_three(x, w):
        gradients = fh.grad(loss, argnums=(0, 1))
        return *gradients(x, w), *fh.function(gradients)(x, w), fh.jvp(loss, (x, w), (x, w))[1]

    rng = np.random.default_rng(seed)
    mesh = any_mesh(session, rng)
    found = all_three(anyhow(mesh, X, rng), anyhow(mesh, W, rng))
    for got, expected in zip(found, all_three(fh.asarray(X), fh.asarray(W)), strict=True):
        check(got, expected.numpy(), **CLOSE)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "f",
    [
        fh.mean,
        lambda x: x[3, 4],
        lambda x: fh.sum(x[1:] * x[:-1]),
        lambda x: fh.sum(fh.mean(x, axis=0) ** 2),
        lambda x: fh.sum(fh.linalg.diagonal(x)),
        lambda x: fh.sum(x.reshape(-1)[::2]),
    ],
)
def test_a_gradient_is_split_though_its_rule_has_only_a_shape(session, f):
    mesh = fh.Mesh(session.devices())
    gradient = fh.grad(f)(fh.ones((600, 600), device=mesh))
    assert mesh.layout(gradient) == ("all", None)
    check(gradient, fh.grad(f)(fh.ones((600, 600))).numpy(), **CLOSE)


@pytest.mark.parametrize("names", [("data", "model"), (None, "data"), ()])
def test_gradients_pass_through_shards_and_assemble(grid, names):
    def f(x):
        parts = grid.shards(grid.shard(x, *names))
        return fh.sum(grid.assemble([fh.reshape(part**2, -1) for part in parts]))

    copies = 4 // 2 ** sum(map(bool, names))
    np.testing.assert_allclose(fh.grad(f)(fh.asarray(X)).numpy(), 2 * copies * X)


def train(make, optimizer, wrap):
    table, w, bias = (fh.Variable(make(x)) for x in (X, W, np.zeros(5)))

    def step(rows):
        with fh.GradientTape() as tape:
            value = fh.mean((table[rows] @ w + bias - 1) ** 2)
        optimizer.apply(tape.gradient(value, [table, w, bias]), [table, w, bias])
        return value

    step = wrap(step)
    losses = [step(make(np.array(rows))) for rows in ([0, 6, 6], [-1, 3, 2], [1, 1, 1])]
    return *losses, table.read(), w.read(), bias.read()


@pytest.mark.parametrize("wrap", [lambda f: f, fh.function], ids=["eager", "traced"])
@pytest.mark.parametrize("name", ["SGD", "Adam"])
@pytest.mark.sampled
def test_training(mesh, grid, name, wrap):
    make = getattr(fh.optim, name)
    expected = train(fh.asarray, make(0.1), wrap)
    for place in (
        lambda x: mesh.shard(x, "all"),
        lambda x: grid.shard(x, *["model", "data"][: x.ndim]),
    ):
        for got, one in zip(train(place, make(0.1), wrap), expected, strict=True):
            check(got, one.numpy(), **CLOSE)


@pytest.mark.parametrize("names", [("all",), (None, "all"), ()])
def test_every_update_of_a_variable(mesh, names):
    def updated(v):
        v.assign_add(np.arange(6.0))
        v *= 2
        v[1:5, ::2] = 7
        v[2] += 1
        v[[0, 6], [1, 2]] = -1
        v.scatter_add([6, 0, 6], X[:3])
        v.scatter_add(-2, 1.0)
        return v.read()

    v = fh.Variable(mesh.shard(X, *names))
    assert mesh.layout(v) == (*names, None, None)[:2]
    expected = updated(fh.Variable(X)).numpy()
    check(updated(v), expected, **CLOSE)
    with pytest.raises(IndexError, match="7"):
        v.scatter_add([0, 7], 1.0).numpy()
    check(v.read(), expected, **CLOSE)
    v.delete()


def test_a_traced_function_has_loops_draws_and_shard(mesh):
    def f(x, rng):
        x = mesh.shard(x, None, "all") + rng.standard_normal(x.shape)
        return fh.while_loop(lambda x: fh.sum(x * x) > 1, lambda x: (x / 2,), (x,))[0]

    traced, draws = fh.function(f), [fh.random.default_rng(5) for _ in range(2)]
    with mesh:
        for _ in range(2):
            got = traced(fh.asarray(X), draws[0])
            assert mesh.layout(got) == (None, "all")
            check(got, f(fh.asarray(X), draws[1]).numpy())


def test_a_stored_function_keeps_its_layouts(mesh):
    """It is `mesh.shard(x, None, "all") * 2`."""
    stored = fh.graphs.load(Path(__file__).parents[1] / "functions" / "version_2_mesh.function")
    (y,) = stored(fh.asarray(X, device=mesh))
    assert mesh.layout(y) == (None, "all")
    check(y, X * 2)
