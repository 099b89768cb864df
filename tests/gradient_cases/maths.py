"""Sample calls of the mathematical ops, for the test that checks every derivative."""

from functools import partial

import numpy as np

import farhand as fh

_rng = np.random.default_rng(0)


def real(*shape):
    return _rng.standard_normal(shape)


def between(low, high, *shape):
    return _rng.uniform(low, high, shape)


def cplx(*shape):
    return real(*shape) + 1j * real(*shape)


def op(name, **attrs):
    return partial(fh.apply_op, name, **attrs)


def both(function, *shapes):
    """A real call and a complex one."""
    return [(function, tuple(make(*shape) for shape in shapes)) for make in (real, cplx)]


def analytic(function, low=-0.9, high=0.9):
    """A real call within the function's domain, and a complex one away from its branch cuts."""
    x = between(low, high, 2, 3)
    return [(function, (x,)), (function, (x + 1j * between(0.2, 0.7, 2, 3),))]


def binary(function, low=0.5, high=2.0):
    """Both operands broadcast, and then a Python scalar on each side."""
    return [
        (function, (between(low, high, 2, 1), between(low, high, 3))),
        (lambda x: function(x, 1.25) * function(0.75, x), (between(low, high, 3),)),
    ]


def mixed(function):
    return [(function, (cplx(2, 3), cplx(3))), (function, (between(1, 2, 2, 1), cplx(3)))]


def reduction(function, make=real):
    return [
        (function, (make(2, 3),)),
        (partial(function, axis=1), (make(2, 4, 2),)),
        (partial(function, axis=(-1, 0), keepdims=True), (make(2, 2, 3),)),
    ]


def hermitian(a):
    return a + fh.conj(a).mT


def definite(a):
    return a @ fh.conj(a).mT + fh.eye(a.shape[-1])


def conditioned(function):
    return lambda a, *rest: function(a + 4 * fh.eye(a.shape[-1]), *rest)


def projectors(columns):
    """Each column's outer product with itself, which doesn't depend on its phase."""
    return columns[..., :, None, :] * fh.conj(columns)[..., None, :, :]


def eig_invariants(decompose, a):
    values, vectors = decompose(a)
    return values, projectors(vectors)


def svd_invariants(a, full_matrices=False):
    u, s, vh = fh.linalg.svd(a, full_matrices=full_matrices)
    rank = s.shape[-1]
    pairs = u[..., :, None, :rank] * vh.mT[..., None, :, :rank]
    rest_of_u, rest_of_vh = u[..., rank:], vh[..., rank:, :]
    return s, pairs, rest_of_u @ fh.conj(rest_of_u).mT, fh.conj(rest_of_vh).mT @ rest_of_vh


def complete_qr_invariants(a):
    q, r = fh.linalg.qr(a, mode="complete")
    rest = q[..., a.shape[-1] :]
    return q[..., : a.shape[-1]], r, rest @ fh.conj(rest).mT


def einsum(subscripts, *shapes):
    return both(partial(fh.einsum, subscripts), *shapes)


def transform(function):
    sizes = [{}, {"n": 3, "norm": "ortho"}, {"n": 8, "axis": 0, "norm": "forward"}]
    make = real if function in (fh.fft.rfft, fh.fft.ihfft) else cplx
    return [(partial(function, **options), (make(2, 5),)) for options in sizes]


def transform_n(function):
    sizes = [{}, {"s": (4, 3), "axes": (2, 0), "norm": "ortho"}]
    make = real if function is fh.fft.rfftn else cplx
    return [(partial(function, **options), (make(2, 2, 5),)) for options in sizes]


WITH_ZEROS = np.array([[2.0, 0.0, 3.0, 0.5], [0.0, 1.5, 0.0, 2.0]])

CASES = {
    "add": binary(fh.add) + mixed(fh.add),
    "subtract": binary(fh.subtract) + mixed(fh.subtract),
    "multiply": binary(fh.multiply) + mixed(fh.multiply) + both(lambda x: x * 2j, (3,)),
    "divide": binary(fh.divide) + mixed(fh.divide),
    "chain_multiply": binary(op("chain_multiply")) + mixed(op("chain_multiply")),
    "tail_multiply": binary(op("tail_multiply")),
    "log_slope": binary(op("log_slope")),
    "chain_divide": binary(op("chain_divide")) + mixed(op("chain_divide")),
    "remainder": binary(fh.remainder),
    "pow": [
        *binary(fh.pow),
        *mixed(fh.pow),
        (lambda x: x**0 + x**1 + x**2 + x**3, (np.array([-1.5, 0.0, 2.0]),)),
        (fh.pow, (np.array([0.0, 0.0, -2.0, 2.0]), np.array([0, 2, 3, 0], np.uint8))),
        (lambda y: (-2) ** y + 1j**y, (cplx(2),)),
    ],
    "negative": analytic(fh.negative),
    "positive": analytic(fh.positive),
    "reciprocal": analytic(fh.reciprocal, 0.5, 2),
    "square": analytic(fh.square),
    "sqrt": analytic(fh.sqrt, 0.5, 2),
    "hypot": binary(fh.hypot, -2),
    "exp": analytic(fh.exp),
    "expm1": analytic(fh.expm1),
    "log": analytic(fh.log, 0.5, 2),
    "log1p": analytic(fh.log1p, -0.5, 2),
    "log2": analytic(fh.log2, 0.5, 2),
    "log10": analytic(fh.log10, 0.5, 2),
    "logaddexp": binary(fh.logaddexp, -2),
    "sin": analytic(fh.sin),
    "cos": analytic(fh.cos),
    "tan": analytic(fh.tan),
    "asin": analytic(fh.asin),
    "acos": analytic(fh.acos),
    "atan": analytic(fh.atan),
    "atan2": binary(fh.atan2, -2),
    "sinh": analytic(fh.sinh),
    "cosh": analytic(fh.cosh),
    "tanh": analytic(fh.tanh),
    "asinh": analytic(fh.asinh),
    "acosh": [*analytic(fh.acosh, 1.5, 3), (fh.acosh, (np.array([-2 + 1j, -2 - 1j]),))],
    "atanh": analytic(fh.atanh),
    "square_slope": both(op("square_slope"), (2, 3), (3,)),
    "tanh_slope": both(op("tanh_slope"), (2, 3), (3,)),
    "abs": both(fh.abs, (2, 3)),
    "sign": both(fh.sign, (2, 3)),
    "copysign": binary(fh.copysign, -2),
    "conj": both(fh.conj, (3,)),
    "real": both(partial(fh.apply_op, "real"), (3,)),
    "imag": both(partial(fh.apply_op, "imag"), (3,)),
    "total_weight": [(lambda x, w: np.average(x, 0, w), (real(3, 2), between(1, 2, 3)))],
    "nextafter": binary(fh.nextafter),
    "maximum": binary(fh.maximum),
    "minimum": binary(fh.minimum),
    "clip": [
        (fh.clip, (real(4, 3), between(-1, 0, 3), between(0, 1, 4, 1))),
        (fh.clip, (real(4), between(1, 2, 4), between(-1, 0, 4))),
        (lambda x: fh.clip(x, -0.5, 0.5), (real(6),)),
    ],
    "clip_min": [(fh.clip, (real(4, 3), real(3)))],
    "clip_max": [(lambda x, high: fh.clip(x, max=high), (real(4, 3), real(3)))],
    "sum": reduction(fh.sum) + reduction(fh.sum, cplx),
    "mean": reduction(fh.mean) + reduction(fh.mean, cplx),
    "spread": both(op("spread", shape=(2, 3), axis=1, keepdims=False, mean=True), (2,)),
    "prod": [*reduction(fh.prod), (fh.prod, (cplx(3),)), (partial(fh.prod, axis=1), (WITH_ZEROS,))],
    "max": reduction(fh.max),
    "min": reduction(fh.min),
    "median": [*reduction(fh.median), (fh.median, (real(5),))],
    "var": reduction(fh.var) + both(partial(fh.var, correction=1), (4,)),
    "std": reduction(fh.std) + both(partial(fh.std, correction=1), (4,)),
    "vector_norm": reduction(fh.linalg.vector_norm)
    + [
        case
        for order in (0, 1, 2, 3, -1.5, np.inf, -np.inf)
        for case in both(partial(fh.linalg.vector_norm, ord=order, axis=0), (3, 2))
    ],
    "direction": both(op("direction", axis=(0,)), (3, 2)),
    "cumulative_sum": both(fh.cumulative_sum, (4,))
    + both(partial(fh.cumulative_sum, axis=-2, include_initial=True), (3, 2)),
    "cumulative_prod": [
        *both(partial(fh.cumulative_prod, axis=0, include_initial=True), (3, 2)),
        (partial(fh.cumulative_prod, axis=-1), (WITH_ZEROS,)),
    ],
    "diff": [(partial(fh.diff, n=n, axis=0), (real(4, 2),)) for n in (0, 1, 2, 5)],
    "matmul": [
        case
        for shapes in [
            ((2, 3), (3, 4)),
            ((3,), (3,)),
            ((3,), (2, 3, 4)),
            ((2, 4, 3), (3,)),
            ((2, 4, 3), (3, 2)),
            ((2, 1, 2, 3), (3, 3, 2)),
        ]
        for case in both(fh.matmul, *shapes)
    ],
    "chain_matmul": both(op("chain_matmul"), (2, 3), (3, 2)),
    "chain_vecdot": both(op("chain_vecdot", axis=-1), (2, 3), (3,)),
    "chain_einsum": both(op("chain_einsum", subscripts="ij,kj"), (2, 3), (2, 3)),
    "chain_tensordot": both(op("chain_tensordot", left=(0,), right=(1,)), (2, 3), (2, 2)),
    "matmul_adjoint_left": both(op("matmul_adjoint_left"), (2, 3, 2), (3, 4)),
    "matmul_adjoint_right": both(op("matmul_adjoint_right"), (2, 3), (2, 4, 3)),
    "vecdot": both(fh.vecdot, (2, 3), (3,))
    + both(partial(fh.vecdot, axis=-2), (2, 3, 1), (3, 4))
    + both(partial(fh.vecdot, axis=0), (3, 2), (3,)),
    "cross": both(fh.linalg.cross, (2, 3), (3,))
    + both(partial(fh.linalg.cross, axis=0), (3, 1), (3, 2)),
    "tensordot": both(partial(fh.tensordot, axes=((0, 2), (-1, 0))), (2, 3, 4), (4, 2, 2))
    + both(partial(fh.tensordot, axes=0), (2,), (3,)),
    "einsum": einsum("...ij,...kj", (2, 1, 2, 3), (3, 2, 3))
    + einsum("iij->j", (3, 3, 2))
    + einsum("ii,ij,k->i", (3, 3), (3, 2), (2,))
    + einsum("ij,ij->j", (1, 3), (2, 3)),
    "diagonal": both(partial(fh.linalg.diagonal, offset=1), (2, 3, 3))
    + both(partial(fh.linalg.trace, offset=-1), (4, 2)),
    "on_diagonal": both(op("on_diagonal", offset=-1, size=(3, 4)), (2, 2)),
    "solve": both(conditioned(fh.linalg.solve), (3, 3), (3,))
    + both(conditioned(fh.linalg.solve), (3, 3, 3), (3,))
    + both(conditioned(fh.linalg.solve), (3, 3), (2, 3, 2)),
    "chain_solve": both(conditioned(op("chain_solve")), (3, 3), (3, 2)),
    "inv": both(conditioned(fh.linalg.inv), (2, 3, 3)),
    "pinv": both(fh.linalg.pinv, (4, 2))
    + both(fh.linalg.pinv, (2, 2, 4))
    + both(lambda u, v: fh.linalg.pinv(u @ v, rtol=1e-8), (4, 1), (1, 3)),
    "det": both(fh.linalg.det, (2, 3, 3)),
    "cofactors": both(conditioned(op("cofactors")), (2, 3, 3)),
    "slogdet": both(conditioned(fh.linalg.slogdet), (2, 3, 3)),
    "cholesky": both(lambda a: fh.linalg.cholesky(definite(a)), (2, 3, 3))
    + both(lambda a: fh.linalg.cholesky(definite(a), upper=True), (3, 3)),
    "qr": both(fh.linalg.qr, (2, 4, 3))
    + both(fh.linalg.qr, (2, 4))
    + both(complete_qr_invariants, (4, 2)),
    "eigh": [
        (lambda a: fh.linalg.eigh(hermitian(a)), (real(3, 3),)),
        *both(lambda a: eig_invariants(fh.linalg.eigh, hermitian(a)), (2, 3, 3)),
    ],
    "eigvalsh": both(lambda a: fh.linalg.eigvalsh(hermitian(a)), (2, 3, 3)),
    "eig": both(partial(eig_invariants, fh.linalg.eig), (2, 3, 3)),
    "eigvals": both(fh.linalg.eigvals, (2, 3, 3)),
    "svd": [
        (fh.linalg.svd, (real(3, 3),)),
        *both(svd_invariants, (2, 4, 2)),
        *both(partial(svd_invariants, full_matrices=True), (2, 4)),
        (partial(svd_invariants, full_matrices=True), (real(4, 2),)),
    ],
    "svdvals": both(fh.linalg.svdvals, (2, 3, 2)),
    "fft": [*transform(fh.fft.fft), (fh.fft.fft, (real(4),))],
    "ifft": transform(fh.fft.ifft),
    "rfft": transform(fh.fft.rfft),
    "irfft": transform(fh.fft.irfft),
    "hfft": transform(fh.fft.hfft),
    "ihfft": transform(fh.fft.ihfft),
    "fftn": transform_n(fh.fft.fftn),
    "ifftn": transform_n(fh.fft.ifftn),
    "rfftn": transform_n(fh.fft.rfftn),
    "irfftn": transform_n(fh.fft.irfftn),
}
