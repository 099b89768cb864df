"""Loops over elements, slices and masks, as scientific NumPy code has them, on one worker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import farhand as fh
from benchmarks.timing import Effort, median_seconds

N = 64

Loop = Callable[[Any, Any], object]
"""Takes a matrix and a vector, which it may overwrite."""


def element_write(A: Any, v: Any) -> None:
    for i in _ROWS:
        A[i, 3] = 1.5


def moving_update(A: Any, v: Any) -> None:
    for i in _ROWS:
        A[i, :i] -= v[:i]


def element_update(A: Any, v: Any) -> None:
    for i in _ROWS:
        A[i, 3] -= A[i, :3] @ A[:3, 3]


def small_sum(A: Any, v: Any) -> None:
    for _ in _ROWS:
        np.sum(v)


def small_dot(A: Any, v: Any) -> None:
    for _ in _ROWS:
        np.dot(v, v)


def add(A: Any, v: Any) -> None:
    for _ in _ROWS:
        v + v


def masked_write(A: Any, v: Any) -> None:
    mask = v > 0.5
    for _ in _ROWS:
        v[mask] = np.sqrt(v[mask])


def masked_sum(A: Any, v: Any) -> None:
    mask = v > 0.5
    for _ in _ROWS:
        v[mask].sum()


def lu(A: Any, v: Any) -> None:
    for i in range(N // 2):
        for j in range(i):
            A[i, j] -= A[i, :j] @ A[:j, j]
            A[i, j] /= A[j, j]
        for j in range(i, N // 2):
            A[i, j] -= A[i, :i] @ A[:i, j]


def durbin(A: Any, v: Any) -> None:
    r, y = v / N, np.zeros_like(v)
    alpha, beta = -r[0], 1.0
    y[0] = alpha
    for k in range(1, N):
        beta *= 1.0 - alpha * alpha
        alpha = -(r[k] + np.dot(np.flip(r[:k]), y[:k])) / beta
        y[:k] += alpha * np.flip(y[:k])
        y[k] = alpha
    v[:] = y


def gram_schmidt(A: Any, v: Any) -> None:
    for k in range(N // 2):
        A[:, k] /= np.sqrt(np.dot(A[:, k], A[:, k]))
        for j in range(k + 1, N // 2):
            A[:, j] -= A[:, k] * np.dot(A[:, k], A[:, j])


def rank_update(A: Any, v: Any) -> None:
    alpha, B = np.float64(1.5), A.T.copy()
    for i in range(N):
        for k in range(8):
            A[i, : i + 1] += alpha * B[i][k] * B[: i + 1, k]


def seidel(A: Any, v: Any) -> None:
    for i in range(1, N // 4):
        A[i, 1:-1] += A[i - 1, 1:-1] + A[i, 2:] + A[i + 1, 1:-1]
        for j in range(1, N - 1):
            A[i, j] += A[i, j - 1]
            A[i, j] /= 5.0


def shortest_paths(A: Any, v: Any) -> None:
    for k in range(N):
        A[:] = np.minimum(A, np.add.outer(A[:, k], A[k, :]))
        np.minimum(A, A[:, k, None] + A.T[:, k], out=A)


def mandelbrot(A: Any, v: Any) -> None:
    c = (v * 3 - 2) + (v[:, None] * 2 - 1) * 1j
    z = np.zeros_like(c)
    for n in range(50):
        inside = np.less(abs(z), 2.0)
        A[inside] = n
        z[inside] = z[inside] ** 2 + c[inside]


def rings(A: Any, v: Any) -> None:
    for i in range(N):
        ring = np.logical_and(np.less_equal(i / N, A), np.less(A, (i + 1) / N))
        v[i] = A[ring].mean()


def sparse_product(A: Any, v: Any) -> None:
    starts, columns = np.cumsum(v >= 0) * 8 - 8, np.argsort(A).ravel()
    values, x = A.ravel(), v.copy()
    for i in range(N - 1):
        row = slice(starts[i], starts[i + 1])
        v[i] = values[row] @ x[columns[row]]


def branches(A: Any, v: Any) -> None:
    for i in range(N):
        for j in range(4):
            if A[i, j] > 0.5:
                v[i] += 1


_ROWS = list(range(N)) * 64

STATEMENTS: dict[str, Loop] = {
    "A[i, 3] = 1.5": element_write,
    "A[i, :i] -= v[:i]": moving_update,
    "A[i, 3] -= A[i, :3] @ A[:3, 3]": element_update,
    "np.sum(v)": small_sum,
    "np.dot(v, v)": small_dot,
    "v + v": add,
    "v[mask] = np.sqrt(v[mask])": masked_write,
    "v[mask].sum()": masked_sum,
}
"""Each is reported for one statement."""

KERNELS: dict[str, Loop] = {
    loop.__name__: loop
    for loop in (
        *(lu, durbin, gram_schmidt, rank_update, seidel),
        *(shortest_paths, mandelbrot, rings, sparse_product, branches),
    )
}


def microseconds(loop: Loop, put: Callable[[Any], Any], effort: Effort) -> float:
    """Times a loop up to reading what it wrote, and checks that against NumPy."""
    rng = np.random.default_rng(0)
    matrix, vector = rng.random((N, N)) + N * np.eye(N), rng.random(N)

    def run(put: Callable[[Any], Any]) -> list[Any]:
        A, v = put(matrix), put(vector)
        loop(A, v)
        return [np.asarray(A), np.asarray(v)]

    with np.errstate(all="ignore"):
        for ours, theirs in zip(run(put), run(np.array), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-9)
        seconds = median_seconds(lambda: run(put), effort.budget / 8)
    return 1e6 * seconds / (len(_ROWS) if loop in STATEMENTS.values() else 1)


def measure(effort: Effort) -> dict[str, float]:
    figures = {}
    with fh.LocalCluster(1) as cluster, fh.connect(cluster), fh.device("/job:worker/task:0"):
        for name, loop in (STATEMENTS | KERNELS).items():
            figures[name] = microseconds(loop, fh.asarray, effort)
            figures[f"{name}, NumPy"] = microseconds(loop, np.array, effort)
    return figures
