"""Whole programs of the kind that users write, checked against finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import farhand as fh
from tests.support import PS, W0, W1

IDS = np.array([[3, 0, 3, 5], [1, 1, 6, 2]])
FUTURE = np.triu(np.ones((4, 4), bool), 1)
POINTS = np.linspace(0, 2, 10).reshape(5, 2) ** 2


def transformer(first, second, table, projection, gain):
    with fh.device(first):
        hidden = fh.nn.embedding(table, IDS)
        heads = (fh.nn.layer_norm(hidden, gain) @ projection).reshape(2, 4, 3, 2, 2)
        queries, keys, values = (heads[:, :, i].transpose(0, 2, 1, 3) for i in range(3))
        scores = queries @ keys.mT
        scores /= 2
        scores[:, :, FUTURE] = -np.inf
        hidden += fh.einsum("bhqk,bhkd->bqhd", fh.nn.softmax(scores), values).reshape(2, 4, 4)
    with fh.device(second):
        return fh.nn.cross_entropy(fh.nn.gelu(hidden) @ table.T, np.roll(IDS, 1))


def gaussian_process(first, second, lengths, noise, observed):
    with fh.device(first):
        scaled = POINTS / fh.exp(lengths)
        covariance = fh.exp(-fh.sum((scaled[:, None] - scaled) ** 2, axis=-1))
        covariance[range(5), range(5)] += fh.exp(noise)
    with fh.device(second):
        whitened = fh.linalg.solve(fh.linalg.cholesky(covariance), observed)
        return whitened @ whitened + fh.linalg.slogdet(covariance).logabsdet


@pytest.mark.parametrize(
    ("model", "shapes"),
    [(transformer, [(7, 4), (4, 12), (4,)]), (gaussian_process, [(2,), (), (5,)])],
)
def test_a_model_has_the_right_gradients_here_and_split_over_tasks(session, model, shapes):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape) for shape in shapes]
    fh.check_gradients(lambda *weights: model(None, None, *weights), arrays)

    wanted = fh.grad(lambda weights: model(None, None, *weights))(arrays)
    variables = [fh.Variable(array, device=PS) for array in arrays]
    found = fh.grad(lambda weights: model(W0, W1, *weights))(variables)
    for ours, theirs in zip(found, wanted, strict=True):
        assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-12)


def clear_first_row(x):
    x[0] = 0
    x[1, 0] *= 2
    return fh.sum(x * x)


@pytest.mark.parametrize(
    "take", [lambda x: x.reshape(2, 3)[:, :2], lambda x: x.reshape(2, 3).T[:2]]
)
def test_a_source_that_is_a_view_stays_connected_through_writes(device, take):
    wanted = fh.grad(clear_first_row)(take(np.arange(6.0))).numpy()
    x = take(fh.arange(6.0))
    with fh.ForwardAccumulator(x, fh.ones((2, 2))) as accumulator, fh.GradientTape() as tape:
        tape.watch(x)
        y = clear_first_row(x)
    assert_array_equal(tape.gradient(y, x), wanted)
    assert float(accumulator.jvp(y)) == wanted.sum()


@pytest.mark.parametrize("taken_under_the_tape", [False, True])
def test_a_root_and_its_view_are_both_sources_across_a_write(taken_under_the_tape):
    whole = fh.asarray([1.0, 2.0, 3.0])
    part = whole[1:]
    with fh.GradientTape() as tape:
        tape.watch(whole)
        if taken_under_the_tape:
            part = whole[1:]
        tape.watch([part, part])
        whole[1] = 0
        y = fh.sum(whole * whole)
    for_whole, for_part = tape.gradient(y, [whole, part])
    assert_array_equal(for_whole, [2, 0, 6])
    assert_array_equal(for_part, [0, 6])


def test_a_custom_gradient_reads_its_arguments_as_they_were(device):
    @fh.custom_gradient
    def scaled_square(x, *, scale):
        return scale * x * x, lambda g: g * 2 * scale * x

    def residual(x):
        scale = fh.ones(())
        x += scaled_square(x, scale=scale)
        scale += 1
        return x

    assert float(fh.grad(residual)(3.0)) == 7


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("abs", fh.numpy.vectorize(abs)),
        ("apply_along_axis", lambda x: np.apply_along_axis(np.cbrt, 0, x)),
        ("qr", lambda x: np.linalg.qr(x, "raw")),
        ("place", lambda x: np.place(np.ones((2, 2)), np.eye(2), x)),
        ("arange", lambda x: fh.arange(x[0, 0], 5)),
    ],
)
def test_a_call_that_would_cut_the_derivative_names_itself(name, call):
    x = fh.ones((2, 2))
    with pytest.raises(NotImplementedError, match=f"{name} works on fetched values"):
        fh.vjp(call, x)
    with pytest.raises(NotImplementedError, match=name):
        fh.jvp(call, (x,), (x,))
    with fh.GradientTape() as tape:
        with pytest.raises(NotImplementedError, match=name):
            call(fh.Variable(x))
        tape.watch(x)
        call(fh.stop_gradient(x))


def test_numpy_may_fetch_where_no_derivative_is_lost():
    @fh.custom_gradient
    def cube_root(x):
        root = fh.numpy.vectorize(np.cbrt)(x)
        return root, lambda g: g / (3 * root**2)

    def f(x):
        assert np.isin(x, [8.0])
        return cube_root(x)

    assert_allclose(fh.grad(f)(8.0), 1 / 12)
    assert_allclose(fh.jvp(f, (8.0,), (1.0,))[1], 1 / 12)


def test_accumulating_and_clipping_keep_a_gradient_sparse(device):
    total = fh.SparseGradient([0], np.float32([[2, 4]]), (3, 2))
    total += fh.SparseGradient([0, 2], np.float32([[2, 0], [8, 8]]), (3, 2))
    total /= 4
    total *= fh.asarray(2.0)
    total = np.float32(1) * total
    assert isinstance(total, fh.SparseGradient)
    assert total.dtype == fh.float32
    assert_array_equal(total, [[2, 2], [0, 0], [4, 4]])


@pytest.mark.parametrize(
    "key", [np.s_[[2, 2], :], np.s_[[2, 2], ...], np.s_[np.array(2), :], np.s_[[2, 2], :, ...]]
)
def test_every_spelling_of_a_lookup_gives_a_sparse_gradient(device, key):
    table = np.arange(6.0).reshape(3, 2)
    gradient = fh.grad(lambda rows: fh.sum(rows[key] ** 2))
    found = gradient(fh.Variable(table))
    assert isinstance(found, fh.SparseGradient)
    assert_array_equal(found, gradient(table))


def test_a_variable_that_is_read_once_travels_once(session):
    weights = fh.Variable(np.eye(3), device=PS)
    with fh.GradientTape() as tape, fh.device(W0):
        value, state = weights.read(), fh.ones(3)
        for _ in range(10):
            state = state @ value
    session.sync()
    assert session.stats(W0).live_tensors <= 12  # the states, and one copy of the weights
    assert_array_equal(tape.gradient(state, weights), np.full((3, 3), 10))
