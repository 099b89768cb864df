"""Random calls of every op that has an axis rule."""

import itertools
from typing import NamedTuple

import numpy as np

from farhand_core.ops.base.broadcasting import ElementwiseOp
from farhand_core.ops.base.registry import OPS
from farhand_core.ops.manipulation import PAD_MODES

F32, F64 = np.dtype("float32"), np.dtype("float64")


class Held(np.ndarray):
    """Marks an operand that is a variable's value."""


class Call(NamedTuple):
    names: str
    operands: tuple
    attrs: dict


def call(names, /, *operands, **attrs):
    return Call(names, operands, attrs)


class Draws:
    """Makes operands, and attributes that fit them."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def flag(self):
        return self.pick(False, True)

    def shape(self, ndim=None):
        ndim = self.rng.integers(1, 4) if ndim is None else ndim
        return tuple(self.pick(1, 2, 3, 3, 4, 5) for _ in range(ndim))

    def narrower(self, shape, drops=True):
        """Returns a shape that broadcasts to `shape`."""
        start = self.pick(0, 0, 1, len(shape)) if drops else 0
        return tuple(self.pick(1, size, size) for size in shape[start:])

    def axis(self, ndim):
        return int(self.rng.integers(-ndim, ndim))

    def axes(self, ndim):
        chosen = self.rng.permutation(ndim)[: self.rng.integers(1, ndim + 1)]
        return tuple(int(axis) - self.pick(0, ndim) for axis in chosen)

    def real(self, *shape):
        return np.asarray(self.rng.standard_normal(shape))

    def complex(self, *shape):
        return np.asarray(self.real(*shape) + 1j * self.real(*shape))

    def integers(self, high, *shape):
        return np.asarray(self.rng.integers(high, size=shape))


def elementwise(draw):
    shape = draw.shape()
    for name, op in list(OPS.items()):
        if isinstance(op, ElementwiseOp) and name not in ("round_decimals", "astype", "where"):
            shapes = draw.rng.permutation(len(op.vjp))
            shapes = [draw.narrower(shape) if place else shape for place in shapes]
            if name.startswith("bitwise") or name in ("gcd", "lcm", "ldexp"):
                yield call(name, *(draw.integers(8, *each) for each in shapes))
            else:
                yield call(name, *(draw.real(*each) for each in shapes))
    x, other = draw.real(*shape), draw.real(*draw.narrower(shape))
    yield call("round_decimals", x, 1)
    yield call("relu sigmoid normal_cdf copy to_device identity stop_gradient total_weight", x)
    yield call("after", x, draw.real(*draw.shape()))
    yield call("reshard", x, names=())
    yield call("reinterpret", x, dtype=np.dtype(draw.pick("int64", "uint16")))
    yield call("checked", x, np.array(True), message="never")
    yield call("astype", x, dtype=F32)
    yield call("where", other > 0, x, draw.pick(0, other))
    yield call("complex_part", draw.complex(*shape), imaginary=draw.flag())
    yield call("broadcast_to", other, shape=shape)
    yield call("full", draw.pick(2.0, other, other[None, None]), shape=shape, dtype=F64)
    yield call("full_like", x, other, dtype=F32)


def reductions(draw):
    x = draw.real(*draw.shape())
    axes = draw.pick(None, draw.axes(x.ndim), draw.axes(x.ndim))
    where = {"axis": draw.pick(axes, draw.axis(x.ndim)), "keepdims": draw.flag()}
    spotted = np.where(x > 1.5, np.nan, x)
    yield call("sum prod mean max min nanmax nanmin median var std", draw.pick(x, spotted), **where)
    yield call("sum prod mean max min all any", x > 0, **where)
    for order in (0.0, 1.0, 2.0, 3.0, -2.0, np.inf, -np.inf):
        yield call("vector_norm", x * (x > -1) * draw.pick(1, 1e200), ord=order, **where)
    for mean in (False, True):
        yield call("spread", np.asarray(x.sum(**where)), shape=x.shape, mean=mean, **where)
    yield call("count_nonzero", x > 0, axes=axes, keepdims=draw.flag())
    yield call("argmax argmin", spotted, axis=draw.axis(x.ndim), keepdims=draw.flag())
    values = draw.integers(6, *x.shape)
    yield call("isin", values, draw.integers(6, *draw.shape()), invert=draw.flag())
    yield call("bincount", values.ravel(), *draw.pick([], [x.ravel()]), length=7)
    yield call("histogram", x.ravel(), np.arange(-1.0, 3), *draw.pick([], [x.ravel()]))
    groups = draw.pick(np.sort, np.asarray)(draw.integers(3, len(x)))
    for ufunc in "add", "maximum", "minimum":
        yield call("fold_groups", draw.pick(x, values), groups, ufunc=ufunc, length=4)
        yield call("fold_runs", x, np.arange(0, len(x), 2), ufunc=ufunc)
    yield call("searchsorted", np.arange(5.0), x, *draw.pick([], [np.arange(5)]), side="left")


def lanes(draw):
    x = draw.real(*draw.shape(3))
    axis, axes = draw.axis(3), draw.axes(3)
    yield call("softmax log_softmax direction", x, axis=axes)
    yield call("standardize deviation", x, axis=axes, epsilon=1e-5)
    yield call("softmax_pullback", np.cos(x), x, axis=axes)
    yield call("standardize_pullback", np.cos(x), x, axis=axes, epsilon=1e-5)
    yield call("cumulative_sum cumulative_prod", x, axis=axis, include_initial=draw.flag())
    yield call("accumulate", x, axis=axis, ufunc=draw.pick("maximum", "fmin"))
    yield call("windows", x, axis=axis, size=x.shape[axis] // 2 + 1, step=1)
    yield call(
        "correlate chain_correlate",
        x,
        draw.real(*draw.narrower(x.shape[:-1]), x.shape[-1] // 2 + 1),
    )
    yield call("diff", x, axis=axis, n=draw.pick(0, 1, 2))
    yield call("top_positions", x, k=(x.shape[axis] + 1) // 2, axis=axis, largest=draw.flag())
    yield call("sort argsort", x, axis=axis, descending=draw.flag(), stable=True)
    yield call("fft ifft rfft irfft hfft ihfft", x, axes=(axis,), sizes=(4,), norm="ortho")
    yield call("fftn ifftn rfftn irfftn", x, axes=axes, sizes=(3,) * len(axes), norm="forward")
    yield call("cross", draw.real(*x.shape, 3), draw.real(*draw.narrower(x.shape), 3), axis=-1)
    yield call("cross", draw.real(3, *x.shape), draw.real(3, *x.shape), axis=0)
    labels = draw.integers(x.shape[-1], *x.shape[:-1])
    yield call("cross_entropy", x, labels)
    yield call("one_hot", labels, classes=5, dtype=F32)


def rearrangements(draw):
    x = draw.real(*draw.shape(3))
    (a, b, c), axis, axes = x.shape, draw.axis(3), draw.axes(3)
    yield call("concat", x, x.repeat(2, axis), axis=axis)
    yield call("stack", x, -x, axis=draw.axis(4))
    yield call("roll", x, *[1] * len(axes), axes=axes)
    yield call("roll", x, 1, axes=None)
    yield call("tile", x, repetitions=tuple(draw.pick(1, 1, 2) for _ in range(draw.pick(3, 4))))
    counts = draw.integers(3, x.shape[axis])
    yield call("repeat", x, counts, axis=axis, total=int(counts.sum()))
    widths = tuple(draw.pick((0, 0), (0, 0), (1, 2), (0, 1)) for _ in range(3))
    yield call("pad", x, 7.0, widths=widths, mode=draw.pick(*PAD_MODES))
    yield call("permute_dims", x, axes=tuple(map(int, draw.rng.permutation(3))))
    for shape in (a, -1), (-1, c), (1, a, b, 1, c), (c, b, a), (b, a, c):
        yield call("reshape", x, shape=shape)


def indexing(draw):
    x = draw.real(*draw.shape(4))
    first, second = (draw.integers(min(x.shape), *s) for s in (draw.shape(2), (1,)))
    entries = [draw.pick("all", "all", "index", (1, 1), (None, None, -1), None) for _ in range(3)]
    positions = [0 for entry in entries if entry in ("index", (1, 1))]
    basic = {"pattern": tuple(entries)}
    yield call("getitem", x, *positions, copy=False, **basic)
    yield call("select", x, *map(np.asarray, positions), **basic)

    path = [("getitem", (*basic.items(), ("copy", False)), len(positions))]
    view = OPS["getitem"].kernel(np, x, *positions, copy=False, **basic)
    order = tuple(map(int, draw.rng.permutation(view.ndim)))
    path.append(("permute_dims", (("axes", order),), 0))
    value = draw.real(*draw.pick((), (1,)), *draw.narrower(view.transpose(order).shape))
    yield call("assign", x, value, *positions, path=tuple(path))
    for step, shape in [
        (("reshape", (("shape", (len(x), -1)),), 0), (len(x), 1)),
        (("diagonal", (("offset", 0),), 0), (*x.shape[:2], 1)),
    ]:
        yield call("assign", x, draw.real(*shape), path=(step,))

    turned = (("permute_dims", (("axes", (0, 1, 3, 2)),), 0),)
    for pattern, indices in [
        (("index",), [first]),
        (("all", "index", "index"), [first, second]),
        (("all", "index", "all", "index"), [first, 0]),
        (("all", "index", "gap", "index", "all"), [second, first]),
        ((None, (1, 1), "index"), [0, first]),
        (("all", "index"), [x[0, :, 0, 0] > 0]),
        (("index",), [x[:, :, 0, 0] > 0]),
    ]:
        yield call("gather", x, *indices, pattern=pattern)
        path = draw.pick((), turned)
        view = x.swapaxes(2, 3) if path else x
        shape = draw.narrower(OPS["gather"].kernel(np, view, *indices, pattern=pattern).shape)
        attrs = {"path": path, "pattern": pattern, "accumulate": draw.flag()}
        yield call("scatter", x, draw.real(*shape), *indices, **attrs)
        yield call("unscatter", x, *indices, shape=shape, **attrs)

    axis = draw.axis(4)
    shape = list(draw.narrower(x.shape, drops=False))
    shape[axis] = draw.pick(x.shape[axis], 3)
    yield call("take_along_axis", x, draw.integers(x.shape[axis], *shape), axis=axis)
    yield call("take_rows", x, first)
    yield call("spread_rows", x[first], first, count=len(x))


def products(draw):
    stack, (i, j, k) = draw.shape(), draw.shape(3)
    left, right = draw.complex(*draw.narrower(stack), i, k), draw.real(*stack, k, j)
    for pair in itertools.product([left, draw.real(k)], [right, draw.real(k), draw.real(k, j)]):
        yield call("matmul chain_matmul", *pair)
    yield call("matmul_adjoint_left", left.mT, right)
    yield call("matmul_adjoint_right", left, right.mT)
    yield call("vecdot chain_vecdot", left, draw.real(*stack, 1, k), axis=-1)
    yield call("vecdot chain_vecdot", draw.real(k, i, j), draw.real(k, j), axis=0)
    yield call("tensordot chain_tensordot", left, right, left=(-1,), right=(-2,))
    yield call("einsum chain_einsum", left, right, subscripts="...ik,...kj->...ji")
    yield call(
        "einsum", draw.real(i, i, j), draw.real(j, k), draw.real(1), subscripts="iij,jk,k->i"
    )


def matrices(draw):
    stack, (rows, columns) = draw.shape(2), draw.shape(2)
    a, square = draw.real(*stack, rows, columns), draw.real(*stack, rows, rows)
    definite = square @ square.mT + np.eye(rows)
    yield call("inv det slogdet cofactors eigh eigvalsh eig eigvals", definite)
    yield call("cholesky", definite, upper=draw.flag())
    yield call("qr", a, mode=draw.pick("reduced", "complete"))
    yield call("svd", a, full_matrices=draw.flag())
    yield call("svdvals", a)
    yield call("pinv", a, draw.pick(1e-9, abs(draw.real(*draw.narrower(stack))) / 2))
    yield call("solve chain_solve", definite, draw.real(*draw.narrower(stack), rows, columns))
    yield call("solve chain_solve", definite, draw.real(rows))
    yield call("tril triu", a, draw.pick(-1, 0, 1))
    yield call("diagonal", a, offset=draw.pick(-1, 0, 1))
    yield call("on_diagonal", a, offset=1, size=(columns, columns + 1))


def windows(draw):
    (batch, inputs, outputs), groups = draw.shape(3), draw.pick(1, 1, 2)
    images, filters = (
        draw.real(batch, 4, 5, inputs * groups),
        draw.real(2, 3, inputs, outputs * groups),
    )
    steps = {"stride": (1, 2), "padding": ((1, 0), (1, 1))}
    attrs = {"dilation": (1, 1), "groups": groups, **steps}
    g = draw.real(batch, 4, 3, outputs * groups)
    yield call("conv2d chain_conv2d", images, filters, **attrs)
    yield call("conv2d_images", g, filters, shape=images.shape, **attrs)
    yield call("conv2d_filters", images, g, shape=filters.shape, **attrs)
    attrs = {"size": (2, 3), **steps}
    yield call("max_pool2d", images, **attrs)
    yield call("max_pool2d_spread", draw.real(batch, 4, 3, inputs * groups), images, **attrs)
    yield call("max_pool2d_pick", draw.real(*images.shape), images, **attrs)


def collectives(draw):
    ranks = [draw.real(*[draw.pick(2, 3)] * 3)]
    ranks += [draw.real(*ranks[0].shape) for _ in range(2)]
    op, axis, other = draw.pick("sum", "max", "mean"), draw.axis(3), draw.axis(3)
    for name, attrs in {
        "all_reduce": {"op": op},
        "all_gather": {"axis": axis, "size": None},
        "reduce_scatter": {"op": op, "axis": axis},
        "broadcast": {"root": 0},
        "all_to_all": {"split_axis": axis, "concat_axis": other, "size": None},
    }.items():
        yield call(name, ranks[0], **attrs)
        yield call(f"{name}_group", *ranks, **attrs)


def variables(draw):
    x = draw.real(*draw.shape(3))
    cell, state, steps = x.view(Held), abs(x).view(Held), np.array(2).view(Held)
    rows = draw.integers(len(x), *draw.shape(2))
    yield call("read_variable", cell)
    yield call("read_variable_rows", cell, rows)
    yield call("assign_variable assign_add assign_sub", cell, draw.real(*draw.narrower(x.shape)))
    yield call("scatter_add", cell, rows, draw.real(*draw.narrower(x[rows].shape)))
    for g, *where in [draw.real(*x.shape)], [draw.real(*x[rows].shape), rows]:
        yield call("sgd_step", cell, g, 0.1, 0.01, *where)
        yield call("momentum_step", cell, state, g, 0.1, 0.01, 0.9, *where, nesterov=draw.flag())
        yield call("adam_step", cell, state, state, steps, g, 0.1, 0.01, 0.9, 0.99, 1e-8, *where)


FAMILIES = [
    elementwise,
    reductions,
    lanes,
    rearrangements,
    indexing,
    products,
    matrices,
    windows,
    collectives,
    variables,
]


def calls_by_op(seeds):
    """Returns the operands and attributes of some calls, under each op's name."""
    found = {}
    for seed, family in itertools.product(seeds, FAMILIES):
        for names, operands, attrs in family(Draws(seed)):
            for name in names.split():
                found.setdefault(name, []).append((operands, attrs))
    return found
