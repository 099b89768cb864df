"""QR of a tall matrix, in blocks of rows that fit the cache, on all threads.

Each block is factored by itself, and then the stack of the blocks' triangles is. That is as stable
as one Householder QR, which passes over the whole matrix once for every column.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand_core.dtypes import Array
from farhand_core.ops.base import blas, threads

_MAX_COLUMNS = 256
"""Beyond this, LAPACK's own blocking does as well."""

_SHRINKAGE = 16
"""A block has at least this many rows for each column."""

_TASK = 1 << 18
"""Elements that a thread takes at a time, where the blocks are small enough."""


def is_tall(rows: int, columns: int) -> bool:
    is_large = rows * columns >= _TASK
    return is_large and columns <= _MAX_COLUMNS and rows >= 2 * _task_rows(columns)


def scratch(rows: int, columns: int, itemsize: int) -> int:
    """Returns the bytes that `TallQR` needs besides `basis`, for elements of double precision."""
    tasks = 4 * threads.count() * _task_rows(columns)
    return (tasks + 7 * rows // _height(columns) * columns) * columns * itemsize


def _stacked(columns: int) -> int:
    """Returns the blocks in a task. NumPy keeps the GIL unless they have over 500 columns."""
    return 500 // columns + 1


def _height(columns: int) -> int:
    return max(_TASK // (_stacked(columns) * columns), _SHRINKAGE * columns)


def _task_rows(columns: int) -> int:
    return _stacked(columns) * _height(columns)


class TallQR:
    """The factors of `a`. Without `basis`, an array like `a` to work in, it finds only `r`.

    Attributes:
        r: The triangle. With `basis`, the signs of its rows are those that LAPACK would choose.
    """

    def __init__(self, a: Array, basis: Array | None = None) -> None:
        rows, n = a.shape
        self._height, self._basis = _height(n), basis
        self._blocks = rows // self._height
        self._tasks = threads.even_blocks(self._blocks, self._blocks // _stacked(n))
        # The rows that are left over join the triangles as they are.
        rest = a[self._blocks * self._height :]
        stack = np.empty((self._blocks * n + len(rest), n), a.dtype)
        stack[self._blocks * n :] = rest
        self._weights = np.empty((0 if basis is None else self._blocks, n, n), a.dtype)
        with blas.without_threads():
            threads.share_out(lambda task: self._factor(a, stack, task), self._tasks)
            if basis is None:
                self.r: Array = triangle(stack)
                return
            self._mixing, self.r = qr(stack)
        first = self._mixing[:n]
        signs = _lapack_signs(first - basis[:n] @ (self._weights[0] @ first))
        self._mixing *= signs
        self.r = np.triu(self.r * signs[:, None])

    def _factor(self, a: Array, stack: Array, task: slice) -> None:
        n = a.shape[1]
        packed, scales = np.linalg.qr(_blocks(a, task, self._height), "raw")
        packed = packed.mT
        _blocks(stack, task, n)[...] = np.triu(packed[:, :n])
        if self._basis is None:
            return
        # The reflections V multiply to `I - V T V^H`. This is V, and `T V^H` over the top rows.
        identity = np.eye(n, dtype=a.dtype)
        packed[:, :n] = np.tril(packed[:, :n], -1) + identity
        adjoint, scales = packed.mT.conj(), scales[..., None]
        overlaps = identity + scales * np.triu(adjoint @ packed, 1)
        self._weights[task] = np.linalg.solve(overlaps, scales * adjoint[..., :n])
        _blocks(self._basis, task, self._height)[...] = packed

    def multiply(self, factor: Array | None = None) -> None:
        """Turns `basis` into Q, or into `Q @ factor`."""
        basis, n = self._basis, len(self.r)
        assert basis is not None

        def mixed(rows: Array) -> Any:
            return rows if factor is None else rows @ factor

        def expand(task: slice) -> None:
            top, blocks = mixed(_blocks(self._mixing, task, n)), _blocks(basis, task, self._height)
            for block, head, weights in zip(blocks, top, -self._weights[task] @ top, strict=True):
                block[...] = block @ weights
                block[:n] += head

        with blas.without_threads():
            threads.share_out(expand, self._tasks)
            basis[self._blocks * self._height :] = mixed(self._mixing[self._blocks * n :])


def qr(a: Array) -> tuple[Array, Array]:
    """Returns the reduced factors of any matrix."""
    if not is_tall(*a.shape):
        return np.linalg.qr(a)
    factors = TallQR(a, q := np.empty(a.shape, a.dtype))
    factors.multiply()
    return q, factors.r


def triangle(a: Array) -> Any:
    """Returns R alone, but for the signs of its rows."""
    return TallQR(a).r if is_tall(*a.shape) else np.linalg.qr(a, "r")


def _blocks(x: Array, task: slice, height: int) -> Array:
    return x[task.start * height : task.stop * height].reshape(-1, height, x.shape[1])


def _lapack_signs(top: Array) -> Array:
    """Returns the signs that one Householder QR would give the columns of Q, from its top square.

    They are those that keep the pivots of `top - diag(signs)` large (Ballard and others, 2014).
    """
    signs = np.empty(len(top), top.real.dtype)
    for i in range(len(top)):
        signs[i] = -1 if top[i, i].real >= 0 else 1
        column = top[i + 1 :, i, None] / (top[i, i] - signs[i])
        top[i + 1 :, i + 1 :] -= column * top[i, i + 1 :]
    return signs
