"""Sizes and ranks that a trace doesn't know."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import farhand as fh
from farhand import TensorSpec, float32
from farhand.errors import InvalidArgumentError, InvalidTypeError

BATCH = TensorSpec((None, 64), float32)
W = np.random.default_rng(0).standard_normal((64, 10), np.float32)


def batch(size):
    return np.random.default_rng(size).standard_normal((size, 64), np.float32)


@pytest.mark.parametrize(
    ("f", "shape"),
    [
        (lambda x: fh.tanh(x @ W + 1), (None, 10)),
        (lambda x: x.T @ x, (64, 64)),
        (lambda x: fh.mean(x, axis=0), (64,)),
        (lambda x: fh.var(x, axis=1, keepdims=True), (None, 1)),
        (lambda x: x[:, 3], (None,)),
        (lambda x: x[1:, :8], (None, 8)),
        (lambda x: x[:1], (None, 64)),
        (lambda x: x[-1], (64,)),
        (lambda x: fh.reshape(x, (-1, 8, 8)), (None, 8, 8)),
        (lambda x: fh.reshape(x, (-1,)), (None,)),
        (lambda x: fh.reshape(x, (x.shape[0], 8, -1)), (None, 8, 8)),
        (lambda x: fh.squeeze(x[:, :1], axis=1), (None,)),
        (lambda x: fh.concat([x, x], axis=1), (None, 128)),
        (lambda x: fh.zeros_like(x) + fh.argmax(x), (None, 64)),
        (lambda x: fh.nn.softmax(x), (None, 64)),
        (lambda x: fh.nn.dropout(x, seed=1), (None, 64)),
        (lambda x: fh.linalg.svdvals(x), (None,)),
        (lambda x: x[x > 0], (None,)),
    ],
)
def test_one_trace_serves_every_batch_size(device, f, shape):
    traced = fh.function(f, input_signature=[BATCH])
    for size in (1, 5, 70):
        x = fh.asarray(batch(size))
        result = traced(x)
        assert result.shape == f(x).shape
        assert_allclose(result.numpy(), f(x).numpy(), rtol=1e-5)
    assert traced.trace_count == 1
    assert traced.trace().output_specs[0].shape == shape


@pytest.mark.parametrize(
    ("f", "shapes", "expected"),
    [
        (fh.add, [(None,), (7,)], (7,)),
        (fh.add, [(None, 1), (None,)], (None, None)),
        (fh.matmul, [(None, None), (64, 10)], (None, 10)),
        (fh.matmul, [(None, None, None, None), (3, 64, 10)], (None, 3, None, 10)),
        (fh.matmul, [(None, 3), (None, None)], (None, None)),
        (fh.add, [None, (3,)], None),
        (fh.sum, [None], ()),
        (fh.tanh, [None], None),
    ],
)
def test_inference_keeps_what_is_certain(f, shapes, expected):
    traced = fh.function(f).trace(*[TensorSpec(shape, float32) for shape in shapes])
    assert traced.output_specs == (TensorSpec(expected, float32),)


def test_what_no_size_would_fit_fails_in_the_trace():
    with pytest.raises(InvalidArgumentError, match=r"matmul.*\(None, 64\) and \(3, 3\)"):
        fh.function(lambda x: x @ fh.ones((3, 3))).trace(BATCH)
    with pytest.raises(TypeError, match="bitwise_and"):
        fh.function(lambda x: x & x).trace(BATCH)


def test_unknown_rank(device):
    f = fh.function(lambda x: (x * 2, fh.sum(x)), [TensorSpec(None, fh.float64)])
    for shape in [(), (3,), (2, 0), (1, 2, 1, 2, 1, 2, 1)]:
        doubled, total = f(np.ones(shape))
        assert (doubled.shape, float(total)) == (shape, np.prod(shape))
    assert f.trace_count == 1


def test_arguments_must_fit_the_signature():
    f = fh.function(lambda x, extra: x * extra["k"], [BATCH, {"k": TensorSpec((), float32)}])
    assert f([[1] * 64], extra={"k": 2}).dtype == float32
    with pytest.raises(InvalidArgumentError, match=r"argument 0 must fit .*None, 64.*\(2, 3\)"):
        f(fh.ones((2, 3), dtype=float32), {"k": 2})
    with pytest.raises(InvalidTypeError, match="float64"):
        f(np.ones((2, 64)), {"k": 2})
    with pytest.raises(InvalidTypeError, match="argument 1"):
        f(batch(1), {"k": 2j})
    with pytest.raises(InvalidArgumentError, match="keys"):
        f(batch(1), {"j": 2})
    with pytest.raises(InvalidTypeError, match="has 2 arguments"):
        f(batch(1))
    with pytest.raises(InvalidTypeError, match="list with a TensorSpec"):
        fh.function(abs, BATCH)


def test_sizes_that_clash_raise_at_the_call():
    f = fh.function(fh.add, [BATCH, BATCH])
    with pytest.raises(InvalidArgumentError, match=r"\(2, 64\) and \(3, 64\)"):
        f(batch(2), batch(3))


def test_code_that_needs_the_size_is_traced_for_each_shape():
    f = fh.function(lambda x: fh.sum(x) / x.shape[0], [BATCH])
    with pytest.warns(UserWarning, match="traced for each shape"):
        first = f(batch(2))
    assert_allclose(first.numpy(), batch(2).sum() / 2, rtol=1e-5)
    assert_allclose(f(batch(3)).numpy(), batch(3).sum() / 3, rtol=1e-5)


USES_OF_A_SIZE = [
    lambda x: fh.arange(9)[: x.shape[0]],
    lambda x: fh.arange(9)[x.shape[0]],
    lambda x: fh.arange(9)[:: x.size],
    lambda x: fh.arange(1, x.shape[0]),
    lambda x: fh.eye(3, x.shape[0]),
    lambda x: fh.sum(fh.ones((2, 3, 4)), axis=x.shape[0]),
    lambda x: fh.clip(fh.arange(9), max=x.shape[0]),
    lambda x: fh.fft.fft(fh.arange(9.0), n=x.shape[0]),
    lambda x: fh.reshape(fh.concat([x, x]), (x.shape[0], -1)),
    lambda x: fh.squeeze(x),
    lambda x: x + 1 if x.shape[0] == 2 else x,
    lambda x: x + 1 if x.shape != x[:1].shape else x,
    lambda x: x + 1 if x.size else x,
    lambda x: x * {2: 5}.get(x.shape[0], 1),
    lambda x: x.shape[0],
]


@pytest.mark.parametrize("shape", [(None,), None])
@pytest.mark.parametrize("f", USES_OF_A_SIZE)
def test_any_use_of_an_open_size_gives_the_eager_result(f, shape):
    traced = fh.function(f, [TensorSpec(shape, fh.float64)])
    with pytest.warns(UserWarning, match="traced for each shape"):
        results = [traced(fh.ones(size)) for size in (2, 1)]
    for size, result in zip((2, 1), results, strict=True):
        assert_array_equal(result, f(fh.ones(size)), strict=True)


@pytest.mark.parametrize("f", USES_OF_A_SIZE)
def test_any_use_of_a_size_that_values_decide_is_an_error(f):
    with pytest.raises((TypeError, IndexError)):
        fh.function(lambda x: f(x[x > 0]))(fh.ones(2))


def test_an_open_size_may_be_zero(device):
    first_positive = fh.function(lambda x: x[x > 0][:1])
    assert [first_positive(x).tolist() for x in (np.ones(3), np.zeros(3))] == [[1], []]


def test_an_open_rank_is_not_an_axis():
    f = fh.function(lambda x: fh.sum(fh.ones((2, 3)), axis=x.ndim), [TensorSpec(None, fh.float64)])
    with pytest.warns(UserWarning, match="size is not known|axis"):
        assert f(fh.ones(4)).tolist() == [3, 3]


def test_sizes_that_values_decide(device):
    f = fh.function(lambda x: (fh.sum(x[x > 0] * 2), fh.unique_values(x) + 1))
    for values in ([1, -1, 1, 4], [0, 0, 0, 0]):
        x = np.array(values)
        total, distinct = f(x)
        assert int(total) == 2 * x[x > 0].sum()
        assert distinct.shape == np.unique(x).shape
        assert distinct.tolist() == (np.unique(x) + 1).tolist()


def test_a_training_step_is_traced_once_for_all_batch_sizes(device):
    def train(wrap):
        table, w = fh.Variable(batch(6)), fh.Variable(W)
        b, unused = fh.Variable(W[0]), fh.Variable(1.0)
        optimizer = fh.optim.Adam(0.01)

        def step(x, rows):
            with fh.GradientTape() as tape:
                logits = fh.tanh((x + table[rows]) @ w + b)
                with tape.stop_recording():
                    scale = fh.max(logits)
                loss = fh.mean(fh.nn.log_softmax(logits) ** 2) * scale + fh.sum(w * w)
            gradients = tape.gradient(loss, [table, w, b, unused])
            assert gradients[3] is None
            optimizer.apply(gradients, [table, w, b, unused])
            return loss

        step = wrap(step)
        losses = [step(fh.asarray(batch(n)), fh.arange(n) % 6) for n in (4, 1, 9, 4)]
        return step, fh.fetch([fh.stack(losses), table, w, b])

    step, traced = train(lambda f: fh.function(f, [BATCH, TensorSpec((None,), fh.int64)]))
    for actual, expected in zip(traced, train(lambda f: f)[1], strict=True):
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
    assert step.trace_count == 1
    ((_, graph),) = step.trace().parts(batch(4), np.arange(4))
    assert [node.op for node in graph.nodes].count("tanh") == 1


def test_a_gradient_undoes_a_broadcast_that_the_trace_could_not_see(device):
    def f(x, y):
        return fh.grad(lambda x: fh.sum(fh.grad(lambda x: fh.sum(x**3 * y))(x) * y))(x)

    traced = fh.function(f, [BATCH, BATCH])
    for size in (1, 3):
        x, y = fh.asarray(batch(size)), fh.asarray(batch(3))
        assert_allclose(traced(x, y).numpy(), f(x, y).numpy(), rtol=1e-4, atol=1e-5)
    assert traced.trace_count == 1


def test_a_gradient_through_a_mask(device):
    f = fh.function(fh.grad(lambda x: fh.mean(x[x > 0] ** 2)))
    assert f(np.array([1.0, -1.0, 3.0])).tolist() == [1, 0, 3]
    assert f(np.array([1.0, -1.0, -3.0])).tolist() == [2, 0, 0]
