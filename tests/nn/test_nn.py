"""Holds `farhand.nn` to SciPy and scikit-learn."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, special, stats
from sklearn.metrics import log_loss

import farhand as fh
from farhand import nn
from farhand_core.ops import convolutions

rng = np.random.default_rng(0)
WIDE = np.array([[-1000, -30, -2, 0], [1e-3, 0.5, 30, 1000]])


@pytest.mark.parametrize(
    ("ours", "reference"),
    [
        (nn.relu, lambda x: np.clip(x, 0, None)),
        (nn.sigmoid, special.expit),
        (nn.gelu, lambda x: x * special.erfc(-x / np.sqrt(2)) / 2),
        (nn.softmax, lambda x: special.softmax(x, -1)),
        (lambda x: nn.softmax(x, axis=(0, 1)), special.softmax),
        (lambda x: nn.log_softmax(x, 0), lambda x: special.log_softmax(x, 0)),
        (lambda x: nn.layer_norm(x, epsilon=0), lambda x: stats.zscore(x, -1)),
    ],
)
@pytest.mark.parametrize(
    ("dtype", "rtol"),
    [(fh.float64, 1e-9), (fh.float32, 1e-5), (fh.float16, 3e-3), (fh.bfloat16, 2e-2)],
)
def test_activations(device, ours, reference, dtype, rtol):
    x = WIDE.astype(dtype)
    result = ours(fh.asarray(x))
    assert result.dtype == dtype
    atol = max(float(fh.finfo(dtype).smallest_normal), rtol**3 * 100)
    assert_allclose(result.numpy().astype(float), reference(x.astype(float)), rtol, atol)


def test_approximate_gelu_is_close():
    x = fh.linspace(-6, 6, 101)
    assert 1e-5 < fh.max(fh.abs(nn.gelu(x, approximate=True) - nn.gelu(x))) < 1e-3


def test_awkward_inputs():
    assert_array_equal(nn.relu(fh.asarray([-1, 2])), [0, 2], strict=True)
    assert np.isnan(nn.relu(fh.asarray(np.nan)).numpy())
    assert nn.sigmoid(fh.asarray(0)) == 0.5
    assert_array_equal(nn.softmax(fh.asarray([0, -np.inf])), [1, 0])
    assert nn.softmax(fh.ones((2, 0))).numpy().shape == (2, 0)
    assert nn.conv2d(fh.ones((0, 3, 3, 1)), fh.ones((2, 2, 1, 4))).numpy().shape == (0, 2, 2, 4)


def test_layer_norm_with_weights_over_two_axes():
    x, weight, bias = rng.normal(size=(2, 3, 4)), rng.normal(size=(3, 4)), rng.normal(size=4)
    wanted = stats.zscore(x.reshape(2, 12), -1).reshape(x.shape) * weight + bias
    assert_allclose(nn.layer_norm(x, weight, bias, axis=(1, 2), epsilon=0), wanted)
    fh.check_gradients(nn.layer_norm, (x, weight, bias))


def test_cross_entropy(device):
    logits, labels = rng.normal(size=(6, 3)), np.array([0, 1, 2, 2, 1, 0])
    wanted = log_loss(labels, special.softmax(logits, -1))
    for form in (labels, labels.astype(np.uint8), np.eye(3)[labels]):
        assert_allclose(nn.cross_entropy(logits, form), wanted)
        assert_allclose(nn.cross_entropy(logits, form, reduction="sum"), 6 * wanted)
        assert nn.cross_entropy(logits, form, reduction="none").shape == (6,)
    fh.check_gradients(nn.cross_entropy, (logits, np.eye(3)[labels]))


@pytest.mark.parametrize("label", [1, [0.0, 1.0, 0.0]])
def test_cross_entropy_at_the_extremes(label):
    loss, gradient = fh.value_and_grad(nn.cross_entropy)(np.array([1e4, 0, -np.inf]), label)
    assert loss == 1e4
    assert_array_equal(gradient, [1, -1, 0])


@pytest.mark.parametrize("make", [fh.asarray, fh.Variable])
def test_embedding(device, make):
    table, ids = rng.normal(size=(5, 2)), np.array([[4, 0], [4, -2]])
    assert_array_equal(nn.embedding(make(table), ids), table[ids])
    assert_array_equal(nn.embedding(make(table), 3), table[3])
    with pytest.raises(IndexError, match="5 is out of bounds"):
        nn.embedding(make(table), [5]).numpy()


def correlated(x, filters, stride, padding, dilation, groups):
    x = np.pad(x, ((0, 0), *padding, (0, 0)))
    spans = (np.array(filters.shape[:2]) - 1) * dilation + 1
    spread = np.zeros((*spans, *filters.shape[2:]))
    spread[:: dilation[0], :: dilation[1]] = filters
    channels = [
        signal.correlate(part, kernel[None], "valid", "direct")
        for part, kernels in zip(np.split(x, groups, 3), np.split(spread, groups, 3), strict=True)
        for kernel in np.moveaxis(kernels, 3, 0)
    ]
    return np.concatenate(channels, 3)[:, :: stride[0], :: stride[1]]


@pytest.mark.parametrize("seed", range(20))
def test_conv2d(device, seed):
    draw = np.random.default_rng(seed)
    size, stride, dilation = (tuple(pair) for pair in draw.integers(1, 4, (3, 2)).tolist())
    groups, inputs, outputs = draw.integers(1, 4, 3).tolist()
    options = {"stride": stride, "padding": draw.integers(5, size=(2, 2)).tolist()}
    options |= {"dilation": dilation, "groups": groups}
    x = draw.normal(size=(2, 7, 8, groups * inputs))
    filters = draw.normal(size=(*size, inputs, groups * outputs))
    assert_allclose(nn.conv2d(x, filters, **options), correlated(x, filters, **options), atol=1e-12)


def test_conv2d_takes_a_large_batch_in_parts(monkeypatch):
    def loss(x, filters):
        return fh.sum(nn.conv2d(x, filters, padding=1) ** 2)

    args = rng.normal(size=(5, 4, 4, 2)), rng.normal(size=(3, 3, 2, 3))
    whole = fh.grad(loss, (0, 1))(*args)
    monkeypatch.setattr(convolutions, "_PART_ELEMENTS", 600)
    for ours, wanted in zip(fh.grad(loss, (0, 1))(*args), whole, strict=True):
        assert_allclose(ours, wanted)


def test_same_padding():
    for length, size, stride in itertools.product([1, 5, 6], [1, 2, 3], [1, 2, 4]):
        x = fh.ones((1, length, length, 1))
        wanted = (1, *[-(-length // stride)] * 2, 1)
        assert nn.max_pool2d(x, size, stride=stride, padding="same").shape == wanted
    ends = nn.conv2d(fh.ones((1, 1, 3, 1)), fh.ones((1, 2, 1, 1)), padding="same")
    assert_array_equal(ends[0, 0, :, 0], [2, 2, 1])


@pytest.mark.parametrize("dtype", [fh.float32, fh.bfloat16, fh.int8])
def test_max_pool2d(device, dtype):
    x = rng.integers(-100, -1, (2, 5, 6, 3))
    padded = np.pad(x, ((0, 0), (1, 1), (0, 1), (0, 0)), constant_values=-128)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), axis=(1, 2))
    pooled = nn.max_pool2d(x.astype(dtype), (3, 2), stride=(2, 1), padding=(1, (0, 1)))
    assert_array_equal(pooled.numpy(), windows[:, ::2].max(axis=(4, 5)).astype(dtype), strict=True)


def test_a_tie_in_a_pool_gives_its_gradient_to_the_first():
    gradient = fh.grad(lambda x: fh.sum(nn.max_pool2d(x)))(np.ones((1, 2, 2, 1)))
    assert_array_equal(gradient[0, ..., 0], [[1, 0], [0, 0]])


def test_dropout(device):
    x = fh.ones(20_000, dtype=fh.float16)
    dropped, pullback = fh.vjp(lambda x: nn.dropout(x, 0.75, seed=1), x)
    assert dropped.dtype == x.dtype
    assert set(dropped.tolist()) == {0, 4}
    assert abs(np.mean(dropped.numpy() == 0) - 0.75) < 0.015
    assert_array_equal(pullback(x)[0], dropped)
    assert_array_equal(nn.dropout(x, 0.75, seed=1), dropped)
    assert fh.any(nn.dropout(x) != nn.dropout(x))
    assert fh.all(nn.dropout(x, training=False) == 1)
    assert not fh.any(nn.dropout(x * np.inf, 1))


IMAGES, FILTERS = np.ones((1, 4, 4, 2)), np.ones((3, 3, 2, 1))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.softmax(IMAGES, 4), np.exceptions.AxisError, "softmax"),
        (lambda: nn.relu(IMAGES * 1j), TypeError, "real"),
        (lambda: nn.cross_entropy(WIDE, [0, 4]), IndexError, "label 4"),
        (lambda: nn.cross_entropy(WIDE, [0, -1]), IndexError, "label -1"),
        (lambda: nn.cross_entropy(WIDE, [0]), ValueError, "a label for each row"),
        (lambda: nn.cross_entropy(WIDE, [0.0, 1.0]), ValueError, "must be integers"),
        (lambda: nn.cross_entropy(WIDE, [0, 1], reduction="max"), ValueError, "reduction"),
        (lambda: nn.embedding(WIDE, [True]), TypeError, "integers"),
        (lambda: nn.conv2d(IMAGES[0], FILTERS, padding="same"), ValueError, "batch, height"),
        (lambda: nn.conv2d(IMAGES, FILTERS[0]), ValueError, "channels in"),
        (lambda: nn.conv2d(IMAGES, FILTERS, groups=2), ValueError, "groups=2"),
        (lambda: nn.conv2d(IMAGES, FILTERS, dilation=2), ValueError, "doesn't fit"),
        (lambda: nn.conv2d(IMAGES, FILTERS, stride=0, padding="same"), ValueError, "stride"),
        (lambda: nn.conv2d(IMAGES, FILTERS, stride=1.5), TypeError, "stride"),
        (lambda: nn.conv2d(IMAGES, FILTERS, padding="full"), ValueError, "padding"),
        (lambda: nn.conv2d(IMAGES, FILTERS, padding=-1), ValueError, "negative"),
        (lambda: nn.max_pool2d(IMAGES, 2, padding=2), ValueError, "holds no pixel"),
        (lambda: nn.dropout(IMAGES, 1.5), ValueError, "rate"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_write_to_the_result_of_dropout_never_reaches_its_operand():
    x = fh.ones(3)
    result = nn.dropout(x, training=False)
    result += 1
    assert x.tolist() == [1, 1, 1]


def test_one_hot(device):
    rows = nn.one_hot([[2, 0, 3]], 3, dtype=fh.int8)
    assert rows.dtype == fh.int8 and rows.tolist() == [[[0, 0, 1], [1, 0, 0], [0, 0, 0]]]


@pytest.mark.parametrize("axis", [-1, 0, 1, (0, 2), (0, 1, 2)])
def test_large_tensors_go_in_blocks(device, axis):
    x = np.random.default_rng(0).standard_normal((3, 700, 256))
    tensor = fh.asarray(x)
    assert_allclose(nn.softmax(tensor, axis), special.softmax(x, axis))
    assert_allclose(nn.layer_norm(tensor, axis=axis, epsilon=0), stats.zscore(x, axis), atol=1e-12)


@pytest.mark.parametrize("dtype", [fh.bfloat16, fh.float16, fh.float32])
def test_approximate_gelu_in_blocks(dtype):
    x = fh.linspace(-300, 300, 1 << 19, dtype=dtype)
    with fh.GradientTape() as tape:
        tape.watch(x)
        y = nn.gelu(x, approximate=True)
    slope = tape.gradient(y, x)
    assert y.dtype == slope.dtype == dtype
    assert fh.allclose(y.astype(float), nn.gelu(x.astype(float)), rtol=0.01, atol=0.001)
    assert [slope[0].item(), slope[-1].item()] == [0, 1]


def pullback(layer, x, g):
    return fh.grad(lambda x: fh.sum(layer(x) * g))(fh.asarray(x)).numpy()


def test_the_slope_of_gelu_is_as_exact_from_its_result_as_from_scratch():
    odd = [0, -0.0, 1e-45, -1e-39, 1e-20, 1e-18, 999, -999, 1e13, -3e38, np.inf, -np.inf, np.nan]
    x = np.concatenate([np.linspace(-12, 12, 1 << 16), odd]).astype("float32")
    found = pullback(lambda x: nn.gelu(x, approximate=True), x, np.float32(1))
    wanted = fh.apply_op("gelu_tanh_slope", fh.asarray(x, dtype=float)).numpy()
    assert_allclose(found, wanted, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("layer", [nn.softmax, nn.layer_norm])
def test_large_gradients_along_rows_agree_with_double_precision(layer, dtype):
    x, g = np.random.default_rng(0).standard_normal((2, 4096, 96)).astype(dtype)
    x[0], g[0] = np.nan, 0  # a row that is masked out
    found = pullback(layer, x, g)
    assert found.dtype == dtype and not found[0].any()
    wanted = np.concatenate(
        [pullback(layer, x[rows].astype(float), g[rows]) for rows in (slice(9), slice(-9, None))]
    )
    assert_allclose([*found[:9], *found[-9:]], wanted, atol=20 * np.finfo(dtype).eps)


@pytest.mark.parametrize("name", ["relu", "sigmoid", "gelu_tanh", "chain_multiply", "chain_divide"])
def test_much_float16_gives_what_a_little_does(name):
    x = np.resize(
        np.float16([0, -0.0, 1e-7, -0.3, 2.5, -9, 6e4, np.inf, -np.inf, np.nan]), (700, 100)
    )
    operands = [x, np.sort(x)] if name.startswith("chain") else [x]
    found = fh.apply_op(name, *map(fh.asarray, operands))
    wanted = fh.apply_op(name, *[fh.asarray(each[0]) for each in operands])
    assert_array_equal(found[-1], wanted, strict=True)


def test_a_masked_row_of_much_float16_has_no_part_in_a_gradient():
    x, g = np.ones((2, 3, 128), "float16")
    x[0], g[0] = np.nan, 0
    assert (pullback(lambda w: x @ w, np.ones((128, 128), "float16"), g) == 2).all()
