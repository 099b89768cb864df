"""Every derivative rule, in both modes, at masks, infinities, zeros and large values."""

import functools
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import farhand as fh
from farhand import nn
from farhand._base.trees import leaves, map_leaves
from tests.autodiff.test_rules import CASES

inf, nan = np.inf, np.nan
HALVES = [pytest.param(fh.float16, id="float16"), pytest.param(fh.bfloat16, id="bfloat16")]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from NumPy's side of a check


def is_float(x):
    return isinstance(x, np.ndarray | fh.Tensor) and x.dtype.kind in "fc"


def derivatives(function, args, weight):
    """Returns the results, tangents and gradients, for random seeds times `weight`."""

    def of_floats(*floats):
        floats = iter(floats)
        given = [next(floats).copy() if is_float(x) else as_argument(x) for x in args]
        return list(filter(is_float, leaves(function(*given))))

    def seeds(tensors):
        drawn = (np.random.default_rng(0).uniform(1, 2, x.shape) for x in tensors)
        return [weight * seed for seed in drawn]

    primals = [fh.asarray(x) for x in args if is_float(x)]
    results, pullback = fh.vjp(of_floats, *primals)
    _, tangents = fh.jvp(of_floats, primals, seeds(primals))
    return fh.fetch((results, tangents, list(pullback(seeds(results)))))


def as_argument(x):
    return fh.asarray(x) if isinstance(x, np.ndarray) else x


@pytest.mark.parametrize("name", CASES)
def test_what_is_masked_or_stands_still_adds_nothing_whatever_its_values(name):
    rng = np.random.default_rng(0)

    def spoilt(x, edge):
        if not is_float(x):
            return x
        return np.where(rng.random(x.shape) < 0.4, edge, x)

    for (function, args), edge in itertools.product(CASES[name], [0, inf, -inf, nan, 1e300]):
        try:
            _, *found = derivatives(function, [spoilt(x, edge) for x in args], 0)
        except fh.linalg.LinAlgError:
            continue
        for derivative in leaves(found):
            assert_array_equal(derivative, 0, f"with {edge}")


@pytest.mark.parametrize("name", CASES)
def test_single_precision_agrees_with_double_where_squares_leave_its_range(name):
    def in_range(arrays):
        return all(np.all((x == 0) | ((abs(x) > 1e-35) & (abs(x) < 1e35))) for x in arrays)

    def is_close(found, expected):
        return np.all(abs(found - expected) <= 2e-3 * abs(expected).max(initial=0))

    for (function, args), scale in itertools.product(CASES[name], [1e-24, 1e24]):
        if name.endswith(("divide", "log_slope")) and len(args) == 1:
            continue  # on its way, this derivative is out of range itself
        narrow = [
            np.asarray(x * scale, "F" if x.dtype.kind == "c" else "f") if is_float(x) else x
            for x in args
        ]
        wide = map_leaves(lambda x: x.astype(np.result_type(x, "d")) if is_float(x) else x, narrow)
        try:
            (values, *found), (exact, *expected) = (
                derivatives(function, each, 1) for each in (narrow, wide)
            )
        except fh.linalg.LinAlgError:
            continue
        if in_range(exact) and all(map(is_close, values, exact)):
            for ours, theirs in zip(leaves(found), leaves(expected), strict=True):
                assert not in_range([theirs]) or is_close(ours, theirs), (scale, ours, theirs)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


SLOPES = {
    fh.reciprocal: lambda x: -1 / x**2,
    fh.square: lambda x: 2 * x,
    fh.sqrt: lambda x: 0.5 / np.sqrt(x),
    fh.exp: np.exp,
    fh.expm1: np.exp,
    fh.log: lambda x: 1 / x,
    fh.log1p: lambda x: 1 / (1 + x),
    fh.log2: lambda x: 1 / x / np.log(2),
    fh.log10: lambda x: 1 / x / np.log(10),
    fh.sin: np.cos,
    fh.cos: lambda x: -np.sin(x),
    fh.asin: lambda x: 1 / np.sqrt(1 - x**2),
    fh.acos: lambda x: -1 / np.sqrt(1 - x**2),
    fh.atan: lambda x: 1 / (1 + x**2),
    fh.sinh: np.cosh,
    fh.cosh: np.sinh,
    fh.asinh: lambda x: 1 / np.sqrt(x**2 + 1),
    fh.acosh: lambda x: 1 / np.sqrt(x**2 - 1),
    fh.atanh: lambda x: 1 / (1 - x**2),
    fh.abs: np.sign,
    lambda x: x**3: lambda x: 3 * x**2,
    lambda x: 0.5**x: lambda x: np.log(0.5) * 0.5**x,
    lambda x: 3 / x: lambda x: -3 / x**2,
    lambda x: fh.hypot(x, 2): lambda x: np.sign(x) / np.sqrt(1 + 4 / x**2),
    lambda x: fh.atan2(x, 2): lambda x: 2 / (4 + x**2),
    lambda x: fh.logaddexp(x, 2): lambda x: sigmoid(x - 2),
    lambda x: fh.logaddexp(x, -inf): lambda x: np.where(x > -inf, 1, nan),
    lambda x: fh.logaddexp(x, x): np.ones_like,
}
EDGES = [0, 1e-30, 1e-6, 0.5, 1 - 2**-8, 1, 1 + 2**-7, 9, 300, 6e4, 1e20, 3e38, inf]


def slopes(function, x):
    """Returns the derivative of an elementwise function in each mode."""
    _, tangent = fh.jvp(function, (x,), (fh.ones_like(x),))
    return [
        each.numpy().astype(float) for each in (fh.grad(lambda x: fh.sum(function(x)))(x), tangent)
    ]


@pytest.mark.parametrize("dtype", [*HALVES, fh.float32])
def test_slopes_hold_from_the_smallest_number_to_infinity(dtype):
    x = fh.asarray([*EDGES, *np.negative(EDGES)]).astype(dtype)
    limits = fh.finfo(dtype)
    for number, (function, slope) in enumerate(SLOPES.items()):
        expected = slope(x.numpy().astype(float))
        y = function(x).numpy().astype(float)
        exists = (abs(expected) < limits.max) & ~np.isnan(y) & ~(np.isinf(y) & (expected == 0))
        for found in slopes(function, x):
            tolerances = 5 * float(limits.eps), float(limits.smallest_normal)
            assert_allclose(found[exists], expected[exists], *tolerances, err_msg=f"{number}")


@pytest.mark.parametrize(
    "function",
    [fh.log, fh.log1p, fh.log2, fh.log10, fh.sqrt, fh.asinh, fh.acosh, lambda x: x**0.25],
)
def test_a_formula_that_overflows_has_no_slope_unless_it_is_masked(function):
    def formula(x):
        return function(1 + fh.exp(x))

    x = fh.asarray([1000.0, 1])
    for found, masked in zip(
        slopes(formula, x), slopes(lambda x: fh.where(x > 9, x, formula(x)), x), strict=True
    ):
        assert np.isnan(found[0]) and masked.tolist() == [1, found[1]] and found[1] > 0


@pytest.mark.parametrize(
    "function",
    [
        fh.exp,
        nn.sigmoid,
        lambda x: 2**x,
        lambda x: 1 + fh.expm1(x),
        lambda x: 1 + fh.tanh(x),
        lambda x: fh.logaddexp(x, 0),
        lambda x: np.logaddexp2(x, 0),
        lambda x: np.exp2(x),
        lambda x: nn.softmax(fh.stack([x, 0 * x], axis=1))[:, 0],
    ],
)
def test_a_formula_that_underflows_has_no_gradient_unless_it_is_masked(function):
    x = fh.asarray([-2000.0, 1])
    found = fh.grad(lambda x: fh.log(function(x)).sum())(x).numpy()
    masked = fh.grad(lambda x: fh.where(x < -9, x, fh.log(function(x))).sum())(x)
    assert np.isnan(found[0]) and masked.tolist() == [1, found[1]] and found[1] > 0


@pytest.mark.parametrize("edge", [0.5, inf, nan])
def test_a_large_outer_product_leaves_out_what_is_masked(edge):
    rng = np.random.default_rng(0)
    xs, weights = rng.normal(size=(40, 50)), rng.normal(size=60)
    xs[3, 4], weights[5] = edge, 0
    each = fh.vmap(fh.grad(lambda w, x: (x @ w) @ weights), (None, 0))(fh.ones((50, 60)), xs)
    assert_allclose(each, np.where(weights == 0, 0, xs[:, :, None] * weights))


@pytest.mark.parametrize("function", [nn.gelu, functools.partial(nn.gelu, approximate=True)])
def test_gelu_has_the_slopes_of_relu_far_from_zero(function):
    for found in slopes(function, fh.asarray([1e20, -1e20, inf, -inf], fh.float32)):
        assert_array_equal(found, [1, 0, 1, 0])


DATA = np.array([[1.0, 2.0], [nan, inf]])
GRADIENTS = {
    "guarded root": (lambda x: fh.where(x > 0, fh.sqrt(x), 0), [-1, 0, 4], [0, 0, 0.25]),
    "guarded quotient": (lambda x: fh.where(x != 0, 1 / x, 0), [0, 2], [0, -0.25]),
    "root of a masked value": (lambda x: fh.sqrt(x * np.array([0, 1])), [3, 4], [0, 0.25]),
    "missing targets": (lambda x: np.nansum(fh.square(x - DATA[:, 0])), [3, 3], [4, 0]),
    "missing rows": (lambda w: (DATA @ w)[0], [1, 1], [1, 2]),
    "missing rows in einsum": (lambda w: fh.einsum("ij,j", DATA, w)[0], [1, 1], [1, 2]),
    "masked logaddexp": (
        lambda x: fh.logaddexp(fh.logaddexp(x[0], x[1]), x[2]),
        [-inf, -inf, 0],
        [0, 0, 1],
    ),
    "large equal terms": (lambda x: fh.logaddexp(x[0], x[1]), [1e17, 1e17], [0.5, 0.5]),
    "masked entropy": (
        lambda x: fh.where(x > -inf, nn.softmax(x) * nn.log_softmax(x), 0),
        [1, 1, -inf],
        [0, 0, 0],
    ),
    "nanstd of equal values": (np.nanstd, [2, 2, nan], [0, 0, 0]),
    "repeated sample": (lambda x: np.interp(x, [0.0, 1, 1], [0.0, 2, 5]), [0.5, 2], [2, 0]),
    "interp at infinity": (lambda y: np.interp([0.5, inf], [0.0, 1], y), [0, 2], [0.5, 1.5]),
    "large norm": (fh.linalg.vector_norm, [6e200, 8e200], [0.6, 0.8]),
    "overflowing norm": (fh.linalg.vector_norm, [1.2e308, 1.6e308], [0.6, 0.8]),
    "small norm": (fh.linalg.vector_norm, [6e-200, 8e-200], [0.6, 0.8]),
    "infinite norm": (fh.linalg.vector_norm, [-inf, 1], [-1, 0]),
    "norm held at zero": (lambda x: fh.linalg.vector_norm(x, ord=-1), [0, 2], [0, 0]),
    "large std": (fh.std, [1e200, 3e200], [-0.5, 0.5]),
    "zero among large factors": (fh.prod, [0, 0, 1e300, 1e300], [0, 0, 0, 0]),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients_at_the_edges(name, device):
    function, values, expected = GRADIENTS[name]
    x = fh.asarray(values, fh.float64)

    def total(x):
        return fh.sum(function(x))

    assert_allclose(fh.grad(total)(x), expected, atol=1e-15)
    assert_allclose([fh.jvp(total, (x,), (v,))[1] for v in np.eye(x.size)], expected, atol=1e-15)


def test_a_zero_gradient_still_has_derivatives_of_its_own():
    def loss(x):
        return fh.sum(fh.where(x > 0, fh.sqrt(x) - 2, 0) ** 2)

    x = fh.asarray([-1.0, 4.0])
    assert_allclose(fh.jvp(fh.grad(loss), (x,), (np.ones(2),))[1], [0, 1 / 8])
    assert_allclose(fh.grad(lambda x: fh.sum(fh.grad(loss)(x)))(x), [0, 1 / 8])


def test_a_nan_that_counts_is_not_hidden():
    gradient = fh.grad(lambda w: fh.sum(np.array([[1, nan]]) @ fh.exp(w)))(fh.zeros((2, 1)))
    assert_array_equal(gradient, [[1], [nan]])


def test_a_negative_base_has_a_tangent_if_the_exponent_stands_still():
    assert fh.jvp(fh.pow, (-2.0, 2.0), (1.0, 0.0))[1] == -4


@pytest.mark.parametrize("scale", [1e20, 1e38])
def test_layer_norm_and_norms_of_large_values(scale):
    x = fh.asarray([[scale, 3 * scale], [1, 3], [scale, scale]], fh.float32)
    assert_allclose(nn.layer_norm(x), [[-1, 1], [-1, 1], [0, 0]], 1e-5)
    for order in (2, 3, -2):
        expected = np.linalg.norm(x.numpy().astype(float), order, axis=1)
        assert_allclose(fh.linalg.vector_norm(x, axis=1, ord=order), expected, 1e-5)


COUNT = 2304  # past where adding 1 changes either kind of half
ZEROS = np.zeros(COUNT, int)
REPEATS = {
    "embedding": lambda x: nn.embedding(x, ZEROS),
    "gather": lambda x: x[ZEROS, ZEROS],
    "take_along_axis": lambda x: fh.take_along_axis(x, ZEROS[:, None], axis=0),
    "repeat": lambda x: fh.repeat(x, COUNT, axis=0),
    "tile": lambda x: fh.tile(x, (COUNT, 1)),
    "pad": lambda x: fh.pad(x, ((0, COUNT - 1), (0, 0)), mode="edge"),
    "broadcast": lambda x: x + fh.zeros((COUNT, 1), x.dtype),
    "fan-in": lambda x: [x + 0 for _ in range(COUNT)],
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("make", [fh.asarray, fh.Variable])
@pytest.mark.parametrize("name", REPEATS)
def test_half_precision_gradients_count_every_repeat(name, make, dtype):
    x = make(fh.zeros((1, 1), dtype))
    with fh.GradientTape() as tape:
        tape.watch(x)
        y = REPEATS[name](x)
    gradient = tape.gradient(y, x)
    assert (gradient.dtype, gradient.item()) == (dtype, COUNT)
    assert fh.Variable(fh.zeros_like(x)).assign_add(gradient).item() == COUNT


@pytest.mark.parametrize("dtype", HALVES)
def test_a_traced_loop_adds_up_half_precision_gradients_in_float32(dtype):
    def repeated(x):
        return fh.while_loop(lambda i, _: i < COUNT, lambda i, y: (i + 1, y + x), (0, x * 0))[1]

    gradient = fh.function(fh.grad(repeated))(fh.zeros((), dtype))
    assert (gradient.dtype, gradient.item()) == (dtype, COUNT)
