"""The kernels that take other ways for large operands, beside NumPy."""

import numpy as np
import pytest

import farhand as fh
from farhand_core.ops import optimizers
from farhand_core.ops.base import copying, parts, tall, threads
from farhand_core.ops.base.plan import Plan
from farhand_core.ops.base.registry import OPS
from tests.core.axis_rules.calls import calls_by_op
from tests.core.axis_rules.test_axis_rules import specs_of
from tests.marks import slow
from tests.oracle import assert_same

SIZE = copying.LARGE + 1234


@pytest.fixture(autouse=True)
def three_threads():
    threads.set_thread_count(3)
    yield
    threads.set_thread_count(1)


def normal(*shape, dtype="float64"):
    values = np.random.default_rng(0).standard_normal((2, *shape), "float32")
    return (values[0] + 1j * values[1] if "complex" in dtype else values[0]).astype(dtype)


def agree(line, *arrays, **tolerance):
    ours, wanted = line(fh, *map(fh.asarray, arrays)), line(np, *arrays)
    for pair in zip(*(x if isinstance(x, tuple) else [x] for x in (ours, wanted)), strict=True):
        assert_same(*pair, **tolerance)


@np.errstate(all="ignore")
def test_every_op_gives_in_parts_what_it_gives_whole(monkeypatch):
    monkeypatch.setattr(parts, "_MIN_PART", 1)
    cuts, run = set(), parts._Cut.run
    monkeypatch.setattr(parts._Cut, "run", lambda *a: cuts.add(a[0]._parts.op.name) or run(*a))
    for name, calls in calls_by_op(range(12)).items():
        op = OPS[name]
        for operands, attrs in calls if op.cut else ():
            monkeypatch.setitem(vars(op), "cut", op.cut._replace(run=1, rereads=False, blas=False))
            whole = op.kernel(np, *operands, **attrs)
            plan = Plan(op, specs_of(operands), attrs, np)
            for found, wanted in zip(
                plan.run(list(operands)), [whole] if plan.single else whole, strict=True
            ):
                np.testing.assert_allclose(found, wanted, 1e-9, 1e-12, err_msg=name, strict=True)
    assert {"matmul", "sort", "gather", "svd", "einsum", "cumulative_sum", "conv2d"} <= cuts


@pytest.mark.parametrize(
    "line",
    [
        lambda xp, x: (x.T.copy(), x[::-1, ::2].copy(), x.T.reshape(-1), x.T.reshape(5, 205, -1)),
        lambda xp, x: (xp.median(x), xp.median(xp.where(x > 4, np.nan, x), axis=1)),
        lambda xp, x: (xp.sum(x.reshape(-1, 25), axis=1), xp.einsum("ij,ij->i", x, x)),
        lambda xp, x: (
            xp.argmax(xp.round(x), axis=0),
            xp.argmin(xp.round(x).reshape(-1, 5), axis=1),
        ),
        lambda xp, x: x[:, :1000].reshape(-1, 10, 100).transpose(2, 0, 1).copy(),
        lambda xp, x: (xp.concat([x, x[:5] > 0]), xp.concat([x, x[:, :3]], axis=-1)),
        lambda xp, x: (xp.stack([x, -x], axis=-1), xp.stack([x.T, x.T]), xp.stack(list(x))),
        lambda xp, x: (xp.roll(x, 7), xp.roll(x, -2000, axis=-1), xp.roll(x.T, 0, axis=0)),
        lambda xp, x: (xp.tile(x, (2, 1, 2)), xp.tile(x[0, :1], SIZE), xp.repeat(x, 2, axis=1)),
        lambda xp, x: (xp.pad(x, ((1, 0), (2, 3)), constant_values=4), xp.full(x.shape, x[0])),
        lambda xp, x: (xp.sort(x, axis=0), xp.sort(x.T), xp.argsort(x, stable=True)),
        lambda xp, x: (x[xp.argmax(x, axis=0)], x.T[:, xp.argmin(x, axis=0)], xp.argmin(x)),
        lambda xp, x: xp.argmin(xp.where(x > 2, np.nan, xp.round(x)).reshape(-1, 5), axis=1),
        lambda xp, x: (x @ x[0], x.T @ x[:, 0], x[:, 0] @ x, x @ x[:4].T, xp.vecdot(x, x)),
        lambda xp, x: (x > 0).astype("int8") @ x[0],
        lambda xp, x: tuple(xp.unique((9 * x).astype("int32"), return_counts=True)),
        lambda xp, x: (xp.fft.fft2(x), xp.fft.irfftn(x, (500, 80), (0, 1)), xp.fft.hfft(x, axis=0)),
        lambda xp, x: (*xp.histogram(x, 50), *xp.histogram(x, 7, (-1, 1), weights=x * x)),
        lambda xp, x: xp.histogram(xp.round(x), [-1, 0, 0.25, 2], weights=x * x),
    ],
)
def test_large_operands(line):
    agree(line, normal(520, 1025), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("shape", [(SIZE,), (3, 50)])
@pytest.mark.parametrize("descending", [False, True])
def test_a_sort_keeps_zeros_in_their_order(shape, descending):
    x = np.round(normal(*shape, dtype="float32"))
    x[x == 2] = np.nan
    flipped = (lambda y: y[..., ::-1]) if descending else (lambda y: y)
    wanted = flipped(np.sort(flipped(x), stable=True))
    found = fh.sort(fh.asarray(x), descending=descending).numpy()
    np.testing.assert_array_equal(found, wanted)
    np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(wanted[wanted == 0]))


def test_every_float16_is_widened_exactly():
    halves = np.arange(1 << 16, dtype="uint16").view("float16")
    for x in halves, halves[np.isfinite(halves)]:
        assert copying.cast(np, x, np.dtype("float32")).tobytes() == x.astype("float32").tobytes()


@np.errstate(over="ignore")
def test_float32_is_narrowed_as_numpy_does_it():
    halves = np.arange(0x7C00, dtype="uint16").view("float16").astype("float32")
    ties = (halves[1:] + halves[:-1]) / 2
    x = np.concatenate(
        [halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), ties / 1e30]
    )
    for values in x, -x, np.append(x, np.float32([65519.9, 65520, np.inf, np.nan])):
        found = copying.cast(np, values, np.dtype("float16"))
        assert found.tobytes() == values.astype("float16").tobytes()


@np.errstate(all="ignore")
def test_float16_is_computed_as_numpy_does_it():
    x = normal(520, 1025, dtype="float16")
    agree(
        lambda xp, x: (x * x[0] + 0.1, x.T / 3e-5, xp.nextafter(x, 2 * x), xp.max(x, axis=0)),
        x,
        rtol=0,
    )
    agree(
        lambda xp, x: (xp.exp(x), xp.tanh(x), x.astype("float32").astype("float16")), x, rtol=1e-3
    )
    tensor = fh.asarray(x)
    tensor *= tensor[::-1]
    assert_same(tensor, x * x[::-1])


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_long_argsort_is_stable(dtype):
    x = np.round(3 * normal(SIZE)).astype(dtype)
    spotted = np.where(x > 0, np.nan, x)
    for values in x, spotted, np.zeros_like(x), np.full(SIZE, np.nan):
        agree(lambda xp, x: xp.argsort(x, stable=True), values)
    assert_same(fh.argsort(fh.asarray(x), descending=True), np.argsort(-x, stable=True))


def test_partial_sums_of_halves_are_not_rounded():
    x = np.repeat(np.float16([100, -100]), SIZE)  # half of it adds up to far more than a half holds
    assert_same(fh.asarray(x) @ fh.ones(2 * SIZE, dtype=fh.float16), np.array(0, "float16"))


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128"])
@pytest.mark.parametrize("shape", [(20011, 7), (17001, 1), slow((3001, 24))])
def test_tall_factors_are_numpys_with_their_signs(shape, dtype, monkeypatch):
    monkeypatch.setattr(tall, "_TASK", 1)
    x = normal(*shape, dtype=dtype) * np.arange(1, shape[1] + 1, dtype="float32")
    x = np.concatenate([x] * -(-2 * tall._task_rows(shape[1]) // len(x)))
    close = {"rtol": 1e-3, "atol": 1e-3} if dtype == "float32" else {"rtol": 1e-9, "atol": 1e-9}
    agree(lambda xp, x: tuple(xp.linalg.qr(x)), x, **close)
    agree(
        lambda xp, x: (
            xp.linalg.pinv(x),
            xp.linalg.pinv(x.T),
            xp.linalg.svdvals(x),
            xp.linalg.svdvals(x.T),
        ),
        x,
        **close,
    )
    for matrix in x, x.T:
        agree(lambda xp, x: tuple(xp.linalg.svd(x, full_matrices=False)), matrix, **close)


def test_tall_factors_of_a_singular_matrix_are_orthonormal():
    x = normal(70_000, 8) * np.logspace(0, -14, 8)
    x[:, 2], x[:, 5], x[:30_000] = 0, x[:, 0], 0
    assert tall.is_tall(*x.shape)
    u, s, vh = fh.fetch(tuple(fh.linalg.svd(fh.asarray(x), full_matrices=False)))
    np.testing.assert_allclose(u.T @ u, np.eye(8), atol=1e-13)
    np.testing.assert_allclose(u * s @ vh, x, atol=1e-12)


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64"])
def test_adam_gives_in_blocks_what_it_gives_whole(dtype, monkeypatch):
    def trained():
        weights = fh.Variable(normal(7, 5, dtype=dtype))
        optimizer = fh.optim.Adam(0.1, weight_decay=0.5)
        for _ in range(3):
            optimizer.apply(weights * weights, weights)
        return weights.numpy()

    whole = trained()
    monkeypatch.setattr(optimizers, "_BLOCK", 8)
    np.testing.assert_allclose(trained(), whole, rtol=1e-6, strict=True)
