"""Sample calls of the ops that create, rearrange and select values."""

from functools import partial

import numpy as np

import farhand as fh
from farhand_core.ops.manipulation import PAD_MODES

rng = np.random.default_rng(0)
normal = rng.standard_normal

X = normal((3, 4))
Z = normal((2, 3)) + 1j * normal((2, 3))
REPEATED = np.array([2, 0, 2, -1])
MASK = X > 0


def written(write):
    """Returns a function that calls `write` on a copy of its first argument, and returns that."""

    def function(x, *rest):
        x = x * 1
        write(x, *rest)
        return x

    return function


def scale_a_row(x, factor):
    x[1] *= factor


def set_imaginary_parts(z, value):
    z.imag[0] = value


def read_a_view_after_a_write(x, value):
    x = x * 1
    column = x[:, 1]
    x[0] = value
    return column * x[0, :3]


def unscatter(shape, accumulate):
    attrs = {"shape": shape, "path": (), "pattern": ("index",), "accumulate": accumulate}
    return partial(fh.apply_op, "unscatter", **attrs)


def _scaled_row(x, i):
    x[i][1:] *= x[0, :3]
    return x


CASES = {
    "copy": [(lambda x: x.copy(), (X,))],
    "astype": [(lambda x: fh.astype(x, fh.complex128) * 1j, (X,))],
    "to_device": [(partial(fh.apply_op, "to_device"), (X,))],
    "reshard": [(partial(fh.apply_op, "reshard", names=()), (X,))],
    "full": [(partial(fh.full, (2, 3)), (normal(shape),)) for shape in ((), (2, 1))],
    "full_like": [(partial(fh.apply_op, "full_like", dtype=fh.float64), (X, normal(4)))],
    "linspace": [
        (partial(fh.linspace, num=4, endpoint=endpoint), (np.array(0.5), np.array(2.0)))
        for endpoint in (True, False)
    ],
    "tril": [(partial(fh.tril, k=1), (normal((2, 3, 4)),))],
    "triu": [(partial(fh.triu, k=-1), (Z,))],
    "getitem": [
        (lambda x: x[1:, None, ::-2], (X,)),
        (lambda x: x[1, 2], (Z,)),
        (lambda x: fh.unstack(fh.flip(x), axis=1), (X,)),
    ],
    "permute_dims": [(lambda x: fh.permute_dims(x, (1, -1, 0)), (normal((2, 3, 4)),))],
    "reshape": [(lambda x: x.reshape(2, -1), (X,)), (lambda x: x.T.ravel(), (Z,))],
    "broadcast_to": [
        (lambda x: fh.broadcast_to(x, (2, 3, 4)), (normal((3, 1)),)),
        (fh.meshgrid, (normal(2), normal(3))),
    ],
    "complex_part": [(lambda z: z.real * z.imag, (Z,))],
    "assign": [
        (written(lambda x, v: x.__setitem__(slice(1, None), v)), (X, normal(4))),
        (written(lambda x, v: x.reshape(6, 2).T[1].fill(v)), (X, normal((1, 1, 6)))),
        (written(lambda x: x.__setitem__(0, x[2])), (X,)),
        (written(scale_a_row), (X, normal(4))),
        (written(lambda x, v: fh.einsum("ii->i", x[:, :3]).fill(v)), (X, normal(3))),
        (written(set_imaginary_parts), (Z, normal(3))),
        (read_a_view_after_a_write, (X, normal(4))),
    ],
    "strided": [
        (lambda x: fh.apply_op("strided", x, 9, shape=(2, 2), strides=(-4, 2)), (X,)),
        (lambda z: fh.apply_op("strided", z.T, 1, shape=(2,), strides=(3,)), (Z,)),
    ],
    "after": [(lambda x, mask: fh.apply_op("after", x, mask), (X, MASK))],
    "select": [
        (lambda x, i: x[i, None, 1:], (X, np.array(-2))),
        (lambda x, i: _scaled_row(x * 1, i), (X, np.array(1))),
    ],
    "gather": [
        (lambda x, mask: x[mask], (X, MASK)),
        (lambda x, rows: x[rows, 1:], (X, REPEATED)),
        (lambda z: z[[[0], [1]], None, [2, 2]], (Z,)),
    ],
    "scatter": [
        (written(fh.Tensor.__setitem__), (X, MASK, np.array(0.5))),
        (written(fh.Tensor.__setitem__), (X, MASK, normal(MASK.sum()))),
        (written(fh.Tensor.__setitem__), (X, REPEATED, normal((4, 4)))),
        (written(lambda x, rows, v: x.T[1:].__setitem__(rows, v)), (X, REPEATED, normal(3))),
        (written(lambda z, v: z.__setitem__([1, 1], v)), (Z, normal((2, 1)))),
        (written(lambda z, v: z.imag.__setitem__([1], v)), (Z, normal(3))),
        (written(np.add.at), (X, REPEATED, normal((4, 1)))),
    ],
    "unscatter": [
        (unscatter((4, 1), accumulate=False), (X, REPEATED)),
        (unscatter((4,), accumulate=True), (X, REPEATED)),
    ],
    "take_along_axis": [
        (partial(fh.take_along_axis, axis=0), (X, np.array([[2], [2], [-1]]))),
        (fh.take_along_axis, (normal((1, 4)), np.array([[0, 0], [3, 1]]))),
    ],
    "concat": [
        (lambda x, y: fh.concat([x, y, x], axis=-1), (X, normal((3, 1)))),
        (lambda x, z: fh.concat([x, z], axis=None), (X, Z)),
    ],
    "stack": [
        (lambda x, y: fh.stack([x, y, x], axis=-2), (X, normal((3, 4)))),
        (lambda x: fh.asarray([[x[0, 0], 1.0], x[1, :2]]), (X,)),
    ],
    "roll": [(lambda x: fh.roll(x, (1, -2), axis=(0, 1)), (X,)), (lambda z: fh.roll(z, 2), (Z,))],
    "tile": [(lambda x: fh.tile(x, (2, 1, 3)), (X,))],
    "repeat": [
        (partial(fh.repeat, axis=-1), (X, np.array([2, 0, 1, 3]))),
        (lambda z: fh.repeat(z, 2), (Z,)),
    ],
    "pad": [
        (lambda x, fill: fh.pad(x, 1, constant_values=fill), (X, np.array(0.5))),
        *((partial(fh.pad, pad_width=((1, 4), (0, 2)), mode=mode), (X,)) for mode in PAD_MODES),
    ],
    "where": [
        (fh.where, (MASK, normal(4), normal((3, 1)))),
        (lambda mask, z: fh.where(mask, 1.5, z), (MASK[:2, :3], Z)),
    ],
    "histogram": [(lambda w: fh.histogram(REPEATED, [-1, 0, 2], weights=w)[0], (normal(4),))],
    "bincount": [(partial(fh.bincount, minlength=4), (abs(REPEATED), normal(4)))],
    "sort": [(fh.sort, (X,)), (partial(fh.sort, axis=0, descending=True), (X,))],
    "unique": [(fh.unique_values, (X,)), (lambda x: fh.unique_all(x).values, (X,))],
}
