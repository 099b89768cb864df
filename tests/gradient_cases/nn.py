"""Sample calls of the neural network ops."""

from functools import partial

import numpy as np

import farhand as fh
from farhand import nn

rng = np.random.default_rng(0)
normal = rng.standard_normal

IDS = np.array([[0, 3], [3, -1]])
CONV = {"stride": (2, 1), "padding": ((1, 0), (1, 2)), "dilation": (1, 2), "groups": 2}
POOL = {"size": (2, 3), "stride": (1, 2), "padding": ((1, 0), (1, 1))}
IMAGES, FILTERS, RESULTS = (2, 4, 5, 4), (2, 2, 2, 6), (2, 2, 6, 6)
POOLED = (2, 4, 3, 4)


def op(name, **attrs):
    return partial(fh.apply_op, name, **attrs)


CASES = {
    "relu": [(nn.relu, (normal((3, 4)),))],
    "sigmoid": [(nn.sigmoid, (3 * normal((3, 4)),)), (nn.sigmoid, (np.zeros(2),))],
    "normal_cdf": [(nn.gelu, (2 * normal((3, 4)),))],
    "gelu_tanh": [
        (partial(nn.gelu, approximate=True), (np.asarray(2 * normal(shape)),)) for shape in (5, ())
    ],
    "gelu_tanh_slope": [
        (op("gelu_tanh_slope"), (np.asarray(2 * normal(shape)),)) for shape in (5, ())
    ],
    "gelu_tanh_slope_given": [
        (lambda x: op("gelu_tanh_slope_given")(x, op("gelu_tanh")(x)), (np.array([0, 1.5, -2]),))
    ],
    "softmax_pullback": [
        (op("softmax_pullback", axis=axis), (normal((2, 3)), normal((2, 3))))
        for axis in ((-1,), (0,))
    ],
    "standardize_pullback": [
        (op("standardize_pullback", axis=axis, epsilon=0.1), (normal((3, 4)), normal((3, 4))))
        for axis in ((-1,), (0,))
    ],
    "standardize": [
        (partial(nn.layer_norm, axis=axis, epsilon=0.1), (normal((2, 3, 4)),))
        for axis in (-1, (0, 2))
    ],
    "deviation": [(op("deviation", axis=(-1,), epsilon=0.1), (normal((2, 4)),))],
    "softmax": [(partial(nn.softmax, axis=axis), (normal((2, 3, 4)),)) for axis in (-1, (0, 2))],
    "log_softmax": [(partial(nn.log_softmax, axis=axis), (normal((3, 4)),)) for axis in (-1, 0)],
    "cross_entropy": [
        (nn.cross_entropy, (normal((2, 2, 4)), abs(IDS))),
        (nn.cross_entropy, (normal(4), np.array(2))),
    ],
    "take_rows": [(nn.embedding, (normal((5, 3)), IDS))],
    "spread_rows": [(op("spread_rows", count=5), (normal((2, 2, 3)), IDS))],
    "conv2d": [
        (partial(nn.conv2d, **CONV), (normal(IMAGES), normal(FILTERS), normal(6))),
        (partial(nn.conv2d, padding="same"), (normal((1, 3, 3, 1)), normal((3, 3, 1, 2)))),
    ],
    "chain_conv2d": [(op("chain_conv2d", **CONV), (normal(IMAGES), normal(FILTERS)))],
    "conv2d_images": [
        (op("conv2d_images", shape=IMAGES, **CONV), (normal(RESULTS), normal(FILTERS)))
    ],
    "conv2d_filters": [
        (op("conv2d_filters", shape=FILTERS, **CONV), (normal(IMAGES), normal(RESULTS)))
    ],
    "max_pool2d": [
        (nn.max_pool2d, (normal(IMAGES),)),
        (partial(nn.max_pool2d, **POOL), (normal(IMAGES),)),
    ],
    "max_pool2d_spread": [(op("max_pool2d_spread", **POOL), (normal(POOLED), normal(IMAGES)))],
    "max_pool2d_pick": [(op("max_pool2d_pick", **POOL), (normal(IMAGES), normal(IMAGES)))],
    "between": [(op("between"), (rng.uniform(0.1, 0.9, (2, 3)), normal(3), normal((2, 1))))],
    "identity": [(op("identity"), (normal(3),))],
}
