"""A traced step moves the weights and rows that the eager step moves, and no others."""

import numpy as np
import pytest

import farhand as fh

START = np.random.default_rng(0).normal(size=(6, 2))
BATCHES = [([0, 0, 1], 1), ([2, -3, 4], 0), ([3, 1, 1], 2), ([0, 5, 4], 0), ([2, 2, 0], 3)]


def square(x):
    return fh.sum(x**2)


def repeat(count, step, first):
    return fh.while_loop(lambda j, _: j < count, lambda j, x: (j + 1, step(j, x)), (0, first))[1]


def when(condition, loss):
    return fh.cond(condition, loss, lambda: fh.zeros(()))


def summed(term, xs):
    return fh.scan(lambda total, x: (total + term(x), None), 0.0, xs)[0]


LOSSES = {
    "branch": lambda e, w, i, k: when(k > 0, lambda: square(e[i] * w)),
    "both branches": lambda e, w, i, k: fh.cond(k > 1, lambda: square(e[i]), lambda: square(e[k])),
    "dense branch": lambda e, w, i, k: fh.cond(k > 1, lambda: square(e), lambda: square(e[i])),
    "scan": lambda e, w, i, k: summed(lambda j: square(e[j] * w), i),
    "loop": lambda e, w, i, k: repeat(k, lambda j, x: x + square(e[i[j]] * w), square(w)),
    "nested": lambda e, w, i, k: summed(lambda j: when(j > k, lambda: square(e[j] * w)), i),
    "remat": lambda e, w, i, k: fh.remat(lambda: when(k > 0, lambda: square(e[i] * w)))(),
    "vmap": lambda e, w, i, k: fh.vmap(lambda j: when(k > 0, lambda: square(e[j])))(i).sum(),
    "times zero": lambda e, w, i, k: when(k > 0, lambda: square(e[i] * (k - 2))),
    "also outside": lambda e, w, i, k: square(e[k]) + when(k > 0, lambda: square(e[i])),
    "dense and outside": lambda e, w, i, k: square(e[i]) + when(k > 1, lambda: square(e)),
    "rows from before": lambda e, w, i, k: (lambda x: when(k > 0, lambda: square(x)))(e[i]),
    "rows from before, and others": lambda e, w, i, k: (
        square(e[k]) + (lambda x: when(k > 0, lambda: square(x)))(e[i])
    ),
    "snapshot": lambda e, w, i, k: when(k > 0, lambda: square(fh.nn.embedding(e.read(), i))),
    "no steps": lambda e, w, i, k: repeat(k, lambda j, x: x + square(e * w), square(w)),
    "rows of a product": lambda e, w, i, k: (
        lambda xs: repeat(k, lambda j, x: x + square(xs[j]), square(w))
    )(e * 2),
    "open sizes": lambda e, w, i, k: when(k > 0, lambda: square((e[i] * w)[i > 0])),
    "open sizes, dense": lambda e, w, i, k: square(w[w > -9]) + when(k > 1, lambda: square(e)),
    "open sizes before": lambda e, w, i, k: (lambda x: when(k > 0, lambda: square(x)))(e[i[i > 0]]),
    "open sizes, too few steps": lambda e, w, i, k: repeat(
        k, lambda j, x: (x[0] + square(x[1]), x[1] * w[w > -9].sum()), (fh.zeros(()), e[0] * 1)
    )[0],
    "vmap of a loop": lambda e, w, i, k: fh.vmap(
        lambda j: repeat(j % 2 * k, lambda n, x: x + square(e[j] * w), fh.zeros(()))
    )(i).sum(),
    "too few steps": lambda e, w, i, k: repeat(
        k, lambda j, x: (x[0] + square(x[1]), x[1] * w), (fh.zeros(()), e[0] * 1)
    )[0],
}


def trained(wrap, loss, place=fh.asarray, unconnected="none", **options):
    weights = fh.Variable(place(START)), fh.Variable(place(START[0]))
    optimizer = fh.optim.Adam(0.1, weight_decay=0.1, **options)

    @wrap
    def step(i, k):
        with fh.GradientTape() as tape:
            value = loss(*weights, i, k)
        gradients = tape.gradient(value, weights, unconnected_gradients=unconnected)
        halved = fh.tree_map(lambda g: g / 2, gradients)
        optimizer.apply(fh.optim.clip_by_global_norm(halved, 3)[0], weights)

    for i, k in BATCHES:
        step(fh.asarray(i), fh.asarray(k))
    return np.concatenate([x.numpy().ravel() for x in weights])


@pytest.mark.parametrize("name", LOSSES)
def test_a_traced_step_is_the_eager_step(name):
    loss = LOSSES[name]
    np.testing.assert_allclose(trained(fh.function, loss), trained(lambda f: f, loss), 1e-9)


@pytest.mark.parametrize("name", ["branch", "loop", "nested", "rows from before", "no steps"])
def test_zeros_for_an_absent_gradient_take_a_step_as_they_do_eagerly(name):
    ours = trained(fh.function, LOSSES[name], unconnected="zero")
    np.testing.assert_allclose(ours, trained(lambda f: f, LOSSES[name], unconnected="zero"), 1e-9)


@pytest.mark.parametrize("sparse_as_dense", [False, True])
@pytest.mark.parametrize("name", ["branch", "loop"])
def test_on_any_device(device, name, sparse_as_dense):
    ours = trained(fh.function, LOSSES[name], sparse_as_dense=sparse_as_dense)
    wanted = trained(lambda f: f, LOSSES[name], sparse_as_dense=sparse_as_dense)
    np.testing.assert_allclose(ours, wanted, 1e-9)


def test_a_norm_is_returned_though_a_gradient_in_it_is_absent():
    weights = [fh.Variable(2.0), fh.Variable([3.0, 4.0])]

    @fh.function
    def norm(k):
        with fh.GradientTape() as tape:
            loss = when(k > 0, lambda: square(weights[0])) + square(weights[1])
        return fh.optim.global_norm(tape.gradient(loss, weights))

    assert float(norm(fh.asarray(0))) == 10


def test_each_example_has_the_rows_that_it_looked_up():
    table = fh.Variable(START)

    def rows(i):
        with fh.GradientTape() as tape:
            loss = summed(lambda j: square(table[j]), i)
        g = tape.gradient(loss, table)
        return g.indices, g

    batch = fh.asarray([[4, 1, 4], [2, 3, 5]])
    numbers, dense = fh.function(fh.vmap(rows))(batch)
    assert list(map(set, numbers.tolist())) == [{1, 4}, {2, 3, 5}]
    np.testing.assert_allclose(dense.numpy(), fh.vmap(rows)(batch)[1].numpy())


def test_a_lookup_in_a_loop_can_be_returned_and_differentiated_again():
    table = fh.Variable(START)

    def gradients(i):
        with fh.GradientTape() as outer:
            with fh.GradientTape() as tape:
                loss = summed(lambda j: fh.sum(table[j] ** 3), i)
            first = tape.gradient(loss, table)
            total = square(first)
        return first, outer.gradient(total, table)

    i = fh.asarray([4, 1, 4])
    ours = fh.function(gradients)(i)
    assert isinstance(ours[0], fh.SparseGradient)
    for x, y in zip(ours, gradients(i), strict=True):
        np.testing.assert_allclose(x.numpy(), y.numpy())


@pytest.mark.parametrize("name", ["loop", "also outside", "no steps"])
def test_on_a_mesh(session, name):
    mesh = fh.Mesh("/job:worker", min_shard_bytes=0)
    ours = trained(fh.function, LOSSES[name], lambda x: fh.asarray(x, device=mesh))
    np.testing.assert_allclose(ours, trained(lambda f: f, LOSSES[name]), 1e-9)
