"""Seeded calls on random meshes, layouts and boundaries."""

import functools
import zlib

import numpy as np
import pytest

import farhand as fh
from farhand._sharding.layouts import Layout
from tests.marks import in_rounds
from tests.sharding.support import any_mesh, anyhow, check


def any_shape(rng, ndim=None):
    ndim = ndim or rng.integers(1, 4)
    return tuple(rng.choice([1, 2, 3, 4, 5, 6, 7, 12, 13], ndim).tolist())


def any_key(rng, shape):
    key = []
    for size in shape[: rng.integers(1, len(shape) + 1)]:
        if rng.random() < 0.15:
            key.append(None)
        if size and rng.random() < 0.25:
            key.append(int(rng.integers(-size, size)))
        else:
            start, stop = (rng.choice([None, int(rng.integers(-size, size + 1))]) for _ in "ab")
            key.append(slice(start, stop, rng.choice([None, None, -1, 2, -3])))
    return (*key, ...)


def any_reshape(rng, size):
    shape = []
    for _ in range(rng.integers(3)):
        shape.append(int(rng.choice([n for n in range(1, size + 1) if size % n == 0] or [1])))
        size //= shape[-1]
    return tuple(rng.permutation([*shape, size]).tolist())


def any_view(rng, shape):
    """Returns a function that takes a view."""
    match rng.integers(5):
        case 0:
            axes = rng.permutation(len(shape)).tolist()
            return lambda x: x.transpose(axes)
        case 1 if len(shape) > 1:
            offset = int(rng.integers(-2, 3))
            return lambda x: x.diagonal(offset)
        case 2:
            new = any_reshape(rng, int(np.prod(shape)))
            return lambda x: x.reshape(new)
    key = any_key(rng, shape) if shape else ...
    return lambda x: x[key]


def pointwise(rng, shape, axis):
    other = tuple(1 if rng.random() < 0.3 else n for n in shape[rng.integers(len(shape)) :])
    return lambda xp, x, y: xp.where(x > y, x * 2, y - x), shape, other


def reduction(rng, shape, axis):
    name = rng.choice(["sum", "mean", "max", "min", "any", "all", "count_nonzero", "median"])
    where = {"axis": rng.choice([None, axis]), "keepdims": bool(rng.integers(2))}
    return lambda xp, x: getattr(xp, name)(x, **where), shape


def product(rng, shape, axis):
    n, k, m = any_shape(rng, 3)
    return lambda xp, x, y: x @ y, (*shape[2:], n, k), (k, m)[: rng.integers(1, 3)]


def views(rng, shape, axis):
    first = any_view(rng, shape)
    second = any_view(rng, first(np.empty(shape)).shape)
    return lambda xp, x: second(first(x)), shape


def long_chains(rng, shape, axis):
    steps, like = [], np.empty(shape := tuple(size + 6 for size in shape))
    for _ in range(5):
        axes, start, step = rng.permutation(len(shape)).tolist(), *rng.choice([[1, 1], [-2, -1]])
        steps.append((axes, slice(int(start), None, int(step))))
        like = like.transpose(axes)[steps[-1][1]]

    def call(xp, x, value):
        view = x if axis else x.reshape(shape)
        for axes, part in steps:
            view = view.transpose(axes)[part]
        view += value
        return x + view.sum()

    return call, shape if axis else shape[::-1], like.shape


def reshape(rng, shape, axis):
    new = any_reshape(rng, int(np.prod(shape)))
    return lambda xp, x: x.reshape(new), shape


def write(rng, shape, axis):
    new = any_reshape(rng, int(np.prod(shape))) if rng.random() < 0.4 else shape
    axes = rng.permutation(len(new)).tolist()
    key = any_key(rng, [new[i] for i in axes])
    target = np.empty(new).transpose(axes)[key].shape
    is_added = rng.random() < 0.3

    def call(xp, x, value):
        if is_added:
            x.reshape(new).transpose(axes)[key] += value
        else:
            x.reshape(new).transpose(axes)[key] = value
        return x

    return call, shape, tuple(1 if rng.random() < 0.2 else n for n in target[rng.integers(2) :])


def write_through_any_views(rng, shape, axis):
    """NumPy says whether the last is still a view, and so whether the write reaches `x`."""
    steps, like = [], np.empty(shape := tuple(2 * size for size in shape))
    for _ in range(rng.integers(2, 6)):
        steps.append(any_view(rng, like.shape))
        if not steps[-1](like).flags.writeable:
            steps.pop()
        else:
            like = steps[-1](like)

    def call(xp, x, value):
        functools.reduce(lambda view, step: step(view), steps, x)[...] = value
        return x

    return call, shape, like.shape


def update(rng, shape, axis):
    def call(xp, x, y):
        x += y
        x *= 2
        x[1:] = x[:-1]
        return x

    return call, shape, shape[rng.integers(len(shape)) :]


def concat(rng, shape, axis):
    shapes = [(*shape[:axis], int(rng.integers(4)), *shape[axis + 1 :]) for _ in range(2)]
    return lambda xp, *parts: xp.concat(parts, axis=axis), shapes[0], shape, shapes[1]


def stack(rng, shape, axis):
    return lambda xp, *parts: xp.stack(parts, axis=axis), shape, shape


def roll(rng, shape, axis):
    shift, axis = int(rng.integers(-9, 9)), rng.choice([None, axis])
    return lambda xp, x: xp.roll(x, shift, axis=axis), shape


def diff(rng, shape, axis):
    n = int(rng.integers(1, 4))
    return lambda xp, x: xp.diff(x, n=n, axis=axis), shape


def pad(rng, shape, axis):
    widths = rng.integers(3, size=(len(shape), 2)).tolist()
    mode = str(rng.choice(["constant", "edge", "reflect", "symmetric", "wrap"]))
    return lambda xp, x: xp.pad(x, widths, mode=mode), shape


def copies(rng, shape, axis):
    times = tuple(rng.integers(1, 3, rng.integers(1, 4)).tolist())
    return lambda xp, x: xp.repeat(xp.tile(x, times), 2, axis=axis), shape


def triangles(rng, shape, axis):
    k = int(rng.integers(-3, 4))
    return lambda xp, x: xp.tril(x, k=k) + xp.eye(*x.shape, k=k) - xp.triu(x), any_shape(rng, 2)


def whole_axes(rng, shape, axis):
    return lambda xp, x: xp.sort(x, axis=axis) + xp.argmax(x, axis=axis, keepdims=True), shape


def sizes_from_values(rng, shape, axis):
    return lambda xp, x: xp.concat(
        [x[x > 0] * 2, xp.sort(xp.unique_values(x)), x[xp.argmax(x) % len(x)].reshape(-1)]
    ), shape


CASES = [
    *(pointwise, reduction, product, views, reshape, write, update, concat, stack, roll, diff),
    *(pad, copies, triangles, whole_axes, sizes_from_values, long_chains, write_through_any_views),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
@in_rounds(4, 100)
def test_a_call_gives_what_numpy_does(session, case, rounds):
    for seed in range(rounds):
        print("seed", seed)
        rng = np.random.default_rng([seed, zlib.crc32(case.__name__.encode())])
        shape = any_shape(rng)
        call, *shapes = case(rng, shape, int(rng.integers(len(shape))))
        arrays = [rng.integers(-9, 10, shape).astype(float) for shape in shapes]
        with any_mesh(session, rng) as mesh:
            got = call(fh, *[anyhow(mesh, x, rng) for x in arrays])
        check(got, call(np, *arrays))


def test_a_worker_that_is_first_for_one_tile_and_second_for_another_counts_each_once(mesh):
    layout = Layout(((0, 200, 400, 600),), ((0, 1), (1, 2), (0, 2)))
    check(fh.sum(fh.Tensor(mesh._upload(np.arange(600.0), layout))), 179_700.0)


def test_a_write_lands_though_a_tile_alone_could_not_be_reshaped_in_place(mesh):
    expected = np.zeros((4, 6))
    x = mesh.assemble([expected[:, :5], expected[:, 5:]], axis=1)
    for each in (x, expected):
        each[:, ::2].reshape(-1)[1:11] = np.arange(10)
    check(x, expected)
