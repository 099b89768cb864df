"""`farhand.linalg` against NumPy, and when its errors are raised."""

import math
from functools import partial

import numpy as np
import pytest

import farhand as fh
from farhand.linalg import LinAlgError
from tests.oracle import assert_same, check, random_array, random_shape
from tests.support import W0

DTYPES = [fh.int16, fh.float32, fh.float64, fh.complex64, fh.complex128]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
SINGULAR = np.ones((2, 2))


def matrices(seed, *, square):
    rng = np.random.default_rng(seed)
    for dtype in DTYPES * 3:
        *stack, rows, columns = random_shape(rng, 2, 4)
        yield rng, random_array(rng, (*stack, rows, rows if square else columns), dtype)


def definite(a):
    return a @ a.conj().mT + np.eye(a.shape[-1], dtype=a.dtype)


def compare(name, *args, **options):
    ours, theirs = (partial(getattr(xp.linalg, name), **options) for xp in (fh, np))
    check(ours, theirs, *args, **CLOSE)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {}) for name in ("cholesky", "det", "eigh", "eigvalsh", "inv", "slogdet")],
        ("cholesky", {"upper": True}),
    ],
)
def test_functions_of_square_matrices_match_numpy(device, name, options):
    for _, a in matrices(0, square=True):
        compare(name, definite(a), **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qr", {}),
        ("qr", {"mode": "complete"}),
        ("svd", {}),
        ("svd", {"full_matrices": False}),
        ("svdvals", {}),
        ("pinv", {"rtol": 1e-5}),
        ("pinv", {"rtol": 0.3}),
        ("matrix_rank", {}),
        ("matrix_rank", {"rtol": 0.3}),
        ("diagonal", {"offset": 1}),
        ("diagonal", {"offset": -2}),
        ("trace", {}),
        ("trace", {"offset": -1, "dtype": fh.complex128}),
    ],
)
def test_functions_of_any_matrix_match_numpy(device, name, options):
    for _, a in matrices(1, square=False):
        if a.size or name not in ("pinv", "matrix_rank"):
            compare(name, a, **options)


def test_empty_matrices_have_rank_zero(device):
    assert_same(fh.linalg.matrix_rank(fh.ones((2, 0, 3))), np.zeros(2, np.int64))
    assert_same(fh.linalg.pinv(fh.ones((2, 0, 3))), np.zeros((2, 3, 0)))


def test_the_default_tolerance_suits_the_dtype(device):
    for dtype in (fh.float32, fh.float64):
        compare("pinv", np.diag([1, 1e-9]).astype(dtype), rtol=None)


def test_each_matrix_may_have_its_own_tolerance(device):
    a = np.stack([np.diag([1.0, 0.1])] * 2)
    compare("matrix_rank", a, rtol=np.array([0.01, 0.5]))
    compare("pinv", a, rtol=np.array([0.01, 0.5]))


def test_eig_is_always_complex(device):
    for _, a in matrices(2, square=True):
        dtype = np.complex64 if a.dtype in (fh.float32, fh.complex64) else np.complex128
        expected = [part.astype(dtype) for part in np.linalg.eig(a)]
        assert_same(fh.linalg.eig(fh.asarray(a)), expected, **CLOSE)
        assert_same(fh.linalg.eigvals(fh.asarray(a)), expected[0], **CLOSE)


def test_solve_matches_numpy(device):
    for rng, a in matrices(3, square=True):
        size = a.shape[-1]
        for shape in [(size,), (size, 2), (2, *a.shape[:-1], 1)]:
            compare("solve", definite(a), random_array(rng, shape, rng.choice(DTYPES)))


@pytest.mark.parametrize("n", [-3, -1, 0, 1, 2, 5])
def test_matrix_power_matches_numpy(device, n):
    for _, a in matrices(4, square=True):
        compare("matrix_power", definite(a) if n < 0 else a, n)


@pytest.mark.parametrize("order", ["fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf])
def test_matrix_norms_match_numpy(device, order):
    for rng, a in matrices(5, square=False):
        compare("matrix_norm", a, ord=order, keepdims=bool(rng.integers(2)))
        compare("norm", a, order, (-1, 0), bool(rng.integers(2)))


@pytest.mark.parametrize("order", [0, 1, 2, 3, 0.5, -1, math.inf, -math.inf])
def test_vector_norms_match_numpy(device, order):
    for rng, a in matrices(6, square=False):
        for axis in (None, -1, (1, 0)):
            if a.size or axis != (1, 0):
                compare("vector_norm", a, ord=order, axis=axis, keepdims=bool(rng.integers(2)))
        compare("norm", a, order, 0)


def test_cross_and_outer_match_numpy(device):
    rng = np.random.default_rng(7)
    for dtype in DTYPES:
        a, b = random_array(rng, (2, 3, 3), dtype), random_array(rng, (3, 3), rng.choice(DTYPES))
        compare("cross", a, b)
        compare("cross", a, b[:, :1], axis=-2)
        compare("outer", a[0, 0], b[0, :2])


@pytest.mark.parametrize("dtype", [fh.float16, fh.bfloat16])
def test_half_precision_is_computed_in_single(device, dtype):
    a = fh.asarray([[4, 0], [0, 16]], dtype=dtype)
    assert_same(fh.linalg.inv(a), np.diag([0.25, 0.0625]).astype(dtype))
    assert_same(fh.linalg.solve(a, a), np.eye(2).astype(dtype))
    assert_same(fh.linalg.svd(a).S, np.array([16, 4]).astype(dtype))
    assert_same(fh.linalg.vector_norm(a * 64, axis=0), np.array([256, 1024]).astype(dtype))


FAILURES = {
    "solve": lambda: fh.linalg.solve(fh.asarray(SINGULAR), fh.ones(2)),
    "inv": lambda: fh.linalg.inv(fh.asarray(SINGULAR)),
    "cholesky": lambda: fh.linalg.cholesky(-fh.eye(2)),
    "matrix_power": lambda: fh.linalg.matrix_power(fh.asarray(SINGULAR), -2),
    **{
        name: partial(lambda name: getattr(fh.linalg, name)(fh.eye(3) * math.inf), name)
        for name in ("eig", "eigvals", "svd", "svdvals", "pinv", "matrix_rank")
    },
}


@pytest.mark.parametrize("name", FAILURES)
def test_an_unfit_matrix_raises_at_the_call(device, name):
    with pytest.raises(np.linalg.LinAlgError):
        FAILURES[name]()


@pytest.mark.parametrize("name", FAILURES)
def test_deferred_errors_surface_at_the_read(session, name):
    with fh.device(W0):
        with fh.deferred_errors():
            result = FAILURES[name]()
        with pytest.raises(LinAlgError, match=r"test_linalg\.py"):
            fh.fetch(result)
        with pytest.raises(LinAlgError):
            FAILURES[name]()


def test_a_backward_pass_does_not_wait_for_a_status(session):
    with fh.device(W0):
        gradient = fh.grad(lambda a: fh.linalg.slogdet(a).logabsdet)(fh.asarray(SINGULAR))
    with pytest.raises(LinAlgError, match="Singular"):
        gradient.numpy()


def test_shape_errors_name_the_function():
    wide = fh.ones((2, 3))
    for name in ("cholesky", "det", "eig", "eigh", "inv", "slogdet"):
        with pytest.raises(LinAlgError, match=rf"{name}: needs square matrices, .* \(2, 3\)"):
            getattr(fh.linalg, name)(wide)
    for name in ("diagonal", "matrix_norm", "matrix_rank", "pinv", "qr", "svd", "trace"):
        with pytest.raises(ValueError, match=rf"{name}: needs a matrix .* \(3,\)"):
            getattr(fh.linalg, name)(wide[0])
    with pytest.raises(ValueError, match=r"solve: the right side of \(2, 2\) .* not \(3,\)"):
        fh.linalg.solve(fh.eye(2), wide[0])
    with pytest.raises(ValueError, match="cross: needs vectors of size 3"):
        fh.linalg.cross(wide, wide, axis=0)
    with pytest.raises(ValueError, match="qr: mode is 'reduced' or 'complete', not 'raw'"):
        fh.linalg.qr(wide, mode="raw")
    with pytest.raises(ValueError, match=r"matrix_norm: ord is .* not 3"):
        fh.linalg.matrix_norm(wide, ord=3)
