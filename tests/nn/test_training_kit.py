"""Clipping, schedules, `ignore_index`, top-k, sampling, and sparse gradients in traces."""

import numpy as np
import pytest

import farhand as fh
from farhand import nn, optim

WAYS = pytest.mark.parametrize("wrap", [lambda f: f, fh.function], ids=["eager", "traced"])


@WAYS
@pytest.mark.parametrize("limit", [0.5, 1e6])
def test_clipping_scales_a_nest_together(wrap, limit):
    rows = np.random.default_rng(0).normal(size=(3, 2))
    sparse = fh.SparseGradient([7, -3, 1], rows, (10, 2))
    given = {"half": np.full(3, 300, np.float16), "none": None, "sparse": [sparse]}
    clipped, norm = wrap(optim.clip_by_global_norm)(given, limit)
    expected = np.sqrt(3 * 300**2 + np.sum(sparse.numpy() ** 2))
    scale = min(1, limit / expected)
    np.testing.assert_allclose(float(norm), expected, rtol=1e-7)
    np.testing.assert_allclose(clipped["half"].numpy(), 300 * scale, rtol=1e-3)
    np.testing.assert_allclose(clipped["sparse"][0].values.numpy(), rows * scale, rtol=1e-6)
    assert clipped["none"] is None
    assert clipped["half"].dtype == np.float16
    np.testing.assert_allclose(float(optim.global_norm(sparse)), np.linalg.norm(sparse.numpy()))


@WAYS
def test_clipping_in_place_scales_each_gradient_once(wrap):
    def clip(x):
        g = x * 1
        return g, optim.clip_by_global_norm([g, g, g[:1], g[1:]], 3**0.5, in_place=True)[0]

    given, (first, second, *views) = wrap(clip)(fh.asarray([3.0, 4.0]))
    for x in (given, first, second, fh.concat(views)):
        np.testing.assert_allclose(x.numpy(), [0.6, 0.8])


def test_schedules():
    def first(schedule):
        return pytest.approx(list(map(schedule, range(7))))

    assert first(optim.linear_schedule(4, 5, warmup=1)) == [2, 4, 3, 2, 1, 0, 0]
    assert first(optim.cosine_schedule(5, 3, final=1)) == [5, 4, 2, 1, 1, 1, 1]
    assert first(optim.exponential_schedule(4, 0.5, 3, staircase=True)) == [4, 4, 4, 2, 2, 2, 1]
    assert optim.exponential_schedule(4, 0.25, 2)(1) == 2


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: optim.clip_by_global_norm([], 0), "above 0"),
        (lambda: optim.cosine_schedule(1, 5, warmup=5), "counts the warmup"),
        (lambda: optim.linear_schedule(1, 5)(-1), "no step -1"),
        (lambda: optim.exponential_schedule(1, 2, 1), "at most 1"),
        (lambda: fh.top_k(fh.ones(3), 4), "k must be"),
        (lambda: fh.random.categorical(fh.asarray([-np.inf, -np.inf])).item(), "nothing above"),
        (lambda: fh.random.categorical(fh.ones(3), top_k=0), "at least 1"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(ValueError, match=words):
        call()


@WAYS
def test_ignored_labels_cost_nothing(wrap):
    logits, labels = np.random.default_rng(0).normal(size=(4, 3)), np.array([2, -100, 0, -100])
    logits[1] = np.nan
    both = wrap(fh.value_and_grad(lambda x, y: nn.cross_entropy(x, y, ignore_index=-100)))
    loss, gradient = both(logits, labels)
    expected, rows = fh.value_and_grad(nn.cross_entropy)(logits[::2], labels[::2])
    np.testing.assert_allclose(float(loss), float(expected))
    np.testing.assert_allclose(gradient.numpy()[::2], rows.numpy())
    assert not gradient.numpy()[1::2].any()
    assert float(both(logits, np.full(4, -100))[0]) == 0


@pytest.mark.parametrize("dtype", ["float16", "float64", "uint8"])
@pytest.mark.parametrize("mode", ["largest", "smallest"])
def test_top_k_starts_a_stable_sort(dtype, mode):
    rng = np.random.default_rng(0)
    for axis, k in [(0, 0), (0, 6), (1, 1), (1, 4), (-1, 8)]:
        x = rng.integers(4, size=(6, 9)).astype(dtype)
        if dtype != "uint8":
            x[rng.random(x.shape) < 0.3] = np.nan
        order = fh.argsort(x, axis, descending=mode == "largest").numpy().take(range(k), axis)
        values, positions = fh.fetch(fh.top_k(x, k, axis=axis, mode=mode))
        np.testing.assert_array_equal(positions, order)
        np.testing.assert_array_equal(values, np.take_along_axis(x, order, axis), strict=True)


@WAYS
def test_each_row_is_sampled_by_its_own_logits(wrap):
    chances = np.array([[0.5, 0.3, 0.2, 0], [0.1, 0.2, 0.3, 0.4]])
    logits = fh.log(fh.asarray(chances)) + 1000
    for k, expected in [(None, chances), (2, [[5 / 8, 3 / 8, 0, 0], [0, 0, 3 / 7, 4 / 7]])]:
        drawn = wrap(fh.random.categorical)(logits, (5000, 2), top_k=k, seed=0).numpy()
        shares = (drawn[..., None] == np.arange(4)).mean(axis=0)
        np.testing.assert_allclose(shares, expected, atol=0.03)
        assert not shares[np.equal(expected, 0)].any()


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("traced", ["step", "gradient", "apply"])
def test_tracing_leaves_an_embeddings_steps_as_they_are(device, traced, is_dense):
    def train(traced, look_up):
        table = fh.Variable(np.ones((4, 2)))
        optimizer = optim.Adam(0.1, weight_decay=0.1, sparse_as_dense=is_dense)
        parts = {
            "gradient": lambda ids: fh.grad(lambda t: fh.sum(look_up(t, ids) ** 2))(table),
            "apply": lambda gradient: optimizer.apply(gradient, table),
            "step": lambda ids: parts["apply"](parts["gradient"](ids)),
        }
        parts |= {traced: fh.function(parts[traced])} if traced else {}
        for row in (0, 1, 1):
            parts["step"](fh.asarray([row]))
        return table.numpy()

    found = train(traced, nn.embedding)
    expected = train(None, (lambda t, ids: t.read()[ids]) if is_dense else nn.embedding)
    np.testing.assert_allclose(found, expected)
    assert (found[3] == 1).all() != is_dense
