"""Draws the operands that `calls.py` names, and builds them for NumPy or for Farhand."""

import math
from typing import Any, NamedTuple

import numpy as np

import farhand as fh
from farhand_core.dtypes import BUILTIN
from tests.oracle import pick, random_array, random_axes, random_axis, random_shape

DTYPES = [*BUILTIN.values(), fh.bool, fh.uint8, fh.float32, fh.float64, fh.float64]
SCALARS = [
    True,
    False,
    0,
    1,
    2,
    -1,
    3,
    200,
    300,
    2**40,
    0.5,
    0.7,
    -2.5,
    1e5,
    math.nan,
    math.inf,
    1j,
]


class Operand(NamedTuple):
    """An array that owns its memory, and the way from it to what a call is given."""

    base: np.ndarray
    form: str = "base"

    def build(self, xp):
        base = xp.array(self.base)
        return base, eval(self.form, {"xp": xp, "base": base})


def values(rng, shape, dtype, edges):
    array = random_array(rng, shape, dtype)
    if edges and dtype.kind != "b" and rng.random() < 0.3:
        if dtype.kind in "iu":
            extremes = [np.iinfo(dtype).min, np.iinfo(dtype).max]
        else:
            extremes = [np.nan, np.inf, -np.inf, -0.0]
        for _ in range(min(array.size, 2)):
            array.flat[rng.integers(array.size)] = pick(rng, extremes)
    return array


def laid_out(rng, array):
    """Returns an operand with these values: a whole array, a view of one, or a scalar."""
    if array.ndim == 0:
        return pick(
            rng, [Operand(array), *(Operand(array[None], f) for f in ("base[0]", "base[0, ...]"))]
        )
    forms = [
        Operand(array),
        Operand(array),
        Operand(array.T.copy(), "base.T"),
        Operand(array[::-1].copy(), "base[::-1]"),
        Operand(array.repeat(2, -1), "base[..., ::2]"),
        Operand(np.stack([array, array]), "base[1]"),
        Operand(array, f"xp.broadcast_to(base, {array.shape})"),
    ]
    return pick(rng, forms)


class Draw(dict[str, Any]):
    """One value for each name, drawn when a call first asks for it."""

    def __init__(self, rng, dtype):
        self.rng, self.dtype, self.shape = rng, dtype, random_shape(rng, max_ndim=3)

    def __missing__(self, name):
        self[name] = self._drawn(name)
        return self[name]

    def array(self, shape, dtype=None, *, edges=True):
        dtype = (
            pick(self.rng, [self.dtype, *DTYPES[:: self.rng.integers(1, 20)]])
            if dtype is None
            else dtype
        )
        return laid_out(self.rng, values(self.rng, shape, dtype, edges))

    def _partner(self):
        """Returns something that broadcasts to `x`, of any kind that an operand can be."""
        rng = self.rng
        shape = [pick(rng, [size, size, 1]) for size in self.shape[rng.integers(4) :]]
        data = values(rng, shape, pick(rng, DTYPES), edges=False)
        return pick(
            rng,
            [
                self.array(shape),
                self.array(shape),
                pick(rng, SCALARS),
                pick(rng, SCALARS),
                data[()],
                data.tolist(),
            ],
        )

    def _drawn(self, name):
        rng, ndim = self.rng, len(self.shape)
        match name:
            case "x":  # any array
                return self.array(self.shape, self.dtype)
            case "e":  # another of its shape
                return self.array(self.shape)
            case "y" | "z":
                return self._partner()
            case "b":  # a mask for `x`
                return self.array(self.shape, fh.bool)
            case "v" | "w":  # vectors
                return self.array((3,), self.dtype if name == "v" else None)
            case "r":  # a rectangle
                return self.array((2, 3), self.dtype)
            case "t":  # three axes
                return self.array((3, 2, 3), self.dtype)
            case "m":  # a positive definite matrix, with distinct eigenvalues
                matrix = np.array([[9, 1, 0], [1, 5, 1], [0, 1, 2]]) * rng.integers(1, 4)
                return laid_out(
                    rng, (np.eye(3) if self.dtype == fh.bool else matrix).astype(self.dtype)
                )
            case "f":  # a finite vector
                return self.array((3,), edges=False)
            case "i":  # indices, of which a few are out of range
                return laid_out(
                    rng, rng.integers(-1, pick(rng, [2, 2, 4]), pick(rng, [(), (3,), (1, 2)]))
                )
            case "s":
                return pick(
                    rng,
                    [
                        pick(rng, SCALARS),
                        pick(rng, SCALARS),
                        np.float32(1.5),
                        np.int8(2),
                        self.array(()),
                    ],
                )
            case "a":  # an axis of `x`
                return random_axis(rng, ndim)
            case "axes":
                return pick(rng, [None, random_axis(rng, ndim), random_axes(rng, ndim)])
            case "k":
                return int(rng.integers(-2, 4))
            case "d":
                return pick(rng, DTYPES)
            case "order":
                return pick(rng, "CFAK")
            case "flag":
                return bool(rng.integers(2))
        raise KeyError(name)
