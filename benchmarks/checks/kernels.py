"""Each kernel beside NumPy's, at 1,000 and at 10 million elements.

`python -m benchmarks.checks.kernels [NAME ...]` prints a line for each case whose name starts so.
Only the kernels that a line of NumPy comes to are timed: no dispatch, and no connection.
"""

from __future__ import annotations

import argparse
import functools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import farhand as fh
from benchmarks.timing import FULL, Effort
from farhand_core.ops.base import blas, threads
from farhand_core.ops.base.broadcasting import ElementwiseOp
from farhand_core.ops.base.plan import Plan
from farhand_core.ops.base.registry import OPS

SIZES = (1000, 10_000_000)

MARGIN, CALL_SECONDS = 1.1, 2e-6
"""A kernel loses if it takes longer than NumPy's by this factor, and a few Python calls besides."""

_LINES = """
    sum: xp.sum(v); sum rows: xp.sum(tall, axis=1); sum columns: xp.sum(tall, axis=0)
    mean: xp.mean(v); prod: xp.prod(v); max: xp.max(v); min rows: xp.min(tall, axis=1)
    var: xp.var(v); std columns: xp.std(tall, axis=0); median: xp.median(v)
    median rows: xp.median(m, axis=1); all: xp.all(v); any rows: xp.any(tall, axis=1)
    vector_norm: xp.linalg.vector_norm(v); count_nonzero: xp.count_nonzero(mask)
    argmax: xp.argmax(v); argmin rows: xp.argmin(tall, axis=1); argmin columns: xp.argmin(m, axis=0)
    cumulative_sum: xp.cumsum(v); cumulative_sum columns: xp.cumsum(m, axis=0)
    cumulative_prod rows: xp.cumprod(tall, axis=1); diff: xp.diff(v); where: xp.where(mask, v, w)
    sort: xp.sort(v); sort rows: xp.sort(m); sort columns: xp.sort(m, axis=0)
    sort integers: xp.sort(small); argsort: xp.argsort(v, stable=False)
    argsort rows: xp.argsort(m, stable=True); unique: xp.unique(small); isin: xp.isin(small, few)
    searchsorted: xp.searchsorted(edges, v); bincount: xp.bincount(small); nonzero: xp.nonzero(mask)
    histogram: xp.histogram(v, 100); histogram edges: xp.histogram(v, edges)
    histogram weights: xp.histogram(v, 100, weights=w)
    gather: v[places]; gather rows: tall[rows]; gather mask: v[mask]
    take_along_axis: xp.take_along_axis(tall, ranks, axis=1)
    copy: v.copy(); copy transposed: m.T.copy(); reshape transposed: m.T.reshape(-1)
    add transposed: m + m.T; astype: v.astype('float32'); astype float16: half.astype('float32')
    multiply float16: half * half; exp float16: xp.exp(half); sum float16: xp.sum(half)
    concat: xp.concat([v, w]); concat columns: xp.concat([tall, tall], axis=1)
    stack: xp.stack([v, w], axis=1); roll: xp.roll(m, 3, axis=1); tile: xp.tile(m, (2, 1))
    repeat: xp.repeat(v, 2); pad: xp.pad(m, 1); pad reflect: xp.pad(m, 2, mode='reflect')
    tril: xp.tril(m); full: xp.full(n, 1.5); arange: xp.arange(n); linspace: xp.linspace(0, 1, n)
    matmul: square @ square; matmul vector: m @ m[0]; matmul vector transposed: m.T @ m[0]
    matmul skinny: tall @ tall[:16]; matmul gram: tall.T @ tall; matmul dot: v @ w
    matmul stack: stack @ stack; matmul float16: half @ half[0]; matmul int8: bytes @ m[0]
    vecdot: xp.vecdot(tall, tall); cross: xp.linalg.cross(tall[:, :3], tall[:, 3:6])
    einsum: xp.einsum('ij,ij->i', tall, tall); tensordot: xp.tensordot(stack, stack[0], 1)
    solve: xp.linalg.solve(square, square); inv stack: xp.linalg.inv(stack)
    det stack: xp.linalg.det(stack); cholesky: xp.linalg.cholesky(square)
    eigh: xp.linalg.eigh(square); qr tall: xp.linalg.qr(tall); pinv tall: xp.linalg.pinv(tall)
    svd tall: xp.linalg.svd(tall, full_matrices=False); svdvals tall: xp.linalg.svdvals(tall)
    lstsq tall: xp.linalg.lstsq(tall, tall[:, 0])
    fft: xp.fft.fft(v); fft rows: xp.fft.fft(tall); rfft rows: xp.fft.rfft(tall)
    fftn: xp.fft.fftn(stack); irfftn: xp.fft.irfftn(stack)
    random_normal: xp.random.default_rng(0).standard_normal(n)
    random_uniform: xp.random.default_rng(0).random(n)
    random_integers: xp.random.default_rng(0).integers(0, 100, n)
"""


def cases() -> dict[str, str]:
    """Returns a line of NumPy under each name, which begins with that of the op that it is for."""
    lines = {}
    for name, op in OPS.items():
        if isinstance(op, ElementwiseOp) and isinstance(getattr(np, name, 0), np.ufunc):
            operands = ["small"] * 2 if name.startswith("bitwise") else ["v", "w"]
            if hasattr(fh, name):
                lines[name] = f"xp.{name}({', '.join(operands[: getattr(np, name).nin])})"
    for case in ";".join(_LINES.strip().splitlines()).split(";"):
        name, _, lines[name.strip()] = case.partition(": ")
    return lines


def operands_of(n: int) -> dict[str, Any]:
    rng, side = np.random.default_rng(0), math.isqrt(n)
    v, w = rng.random((2, n))
    m, tall = v[: side * side].reshape(side, -1), v[: n // 16 * 16].reshape(-1, 16)
    order = min(side, 1000)  # for work that grows with the cube
    return {
        "v": v,
        "w": w,
        "m": m,
        "tall": tall,
        "stack": v[: n // 64 * 64].reshape(-1, 8, 8),
        "square": m[:order, :order] + order * np.eye(order),
        "half": m.astype("float16"),
        "bytes": (100 * m).astype("int8"),
        "mask": v < w,
        "small": rng.integers(0, 1000, n),
        "few": np.arange(0, 1000, 7),
        "edges": np.linspace(0, 1, 101) ** 2,
        "places": rng.integers(0, n, n),
        "rows": rng.integers(0, len(tall), len(tall)),
        "ranks": rng.integers(0, 16, tall.shape),
    }


class Timing(NamedTuple):
    name: str
    size: int
    ours: float
    numpy: float

    @property
    def speed(self) -> float:
        return self.numpy / self.ours

    @property
    def loses(self) -> bool:
        return self.ours > MARGIN * self.numpy + CALL_SECONDS


def _kernels_of(work: Callable[[], object]) -> Callable[[], object]:
    """Does `work`, and returns a function that runs the kernels that it came to again."""
    calls, run = [], Plan.run

    def record(plan: Plan, operands: list[Any], overwrite: bool = False) -> Any:
        calls.append((plan, list(operands)))
        return run(plan, operands)

    def again() -> None:
        for plan, operands in calls:
            run(plan, operands)

    with mock.patch.object(Plan, "run", record):
        work()
    return again


def _best(
    pair: list[Callable[[], object]], repeats: int, clock: Callable[[], float], budget: float
) -> list[float]:
    """Times two functions in turns, so that a change in the machine's speed affects both."""
    best, spent = [math.inf] * 2, 0.0
    for _ in range(5):
        for index, work in enumerate(pair):
            start = clock()
            for _ in range(repeats):
                work()
            spent += (elapsed := clock() - start)
            best[index] = min(best[index], elapsed / repeats)
        if spent > budget:
            break
    return best


def timings(
    names: list[str], sizes: list[int], thread_count: int, effort: Effort = FULL
) -> Iterator[Timing]:
    """With one thread this goes by CPU time, which other programs disturb less."""
    clock = time.process_time if thread_count == 1 else time.perf_counter
    threads.set_thread_count(thread_count)
    blas.ration_threads()
    for size in sizes:
        arrays = operands_of(size)
        tensors = {name: fh.asarray(x) for name, x in arrays.items()}
        for name, line in cases().items():
            if not names or name.startswith(tuple(names)):
                ours, theirs = (
                    eval(f"lambda: {line}", {"xp": xp, "n": size, **values})
                    for xp, values in [(fh, tensors), (np, arrays)]
                )
                theirs = blas.with_threads(theirs, [fh.TensorSpec([size], "float64")])
                with np.errstate(all="ignore"):
                    pair = [_kernels_of(ours), theirs]
                    repeats = max(effort.sized(50_000) // size, 1)
                    yield Timing(name, size, *_best(pair, repeats, clock, effort.budget / 10))


def measure(effort: Effort) -> dict[str, float]:
    figures: dict[str, float] = {}
    sizes = [SIZES[0], effort.sized(SIZES[1])]
    found = list(timings([], sizes, len(os.sched_getaffinity(0)), effort))
    for label, size in zip(("small", "large"), sizes, strict=True):
        each = [timing for timing in found if timing.size == size]
        figures[f"speed, {label}"] = statistics.geometric_mean(x.speed for x in each)
        figures[f"share that keep up, {label}"] = statistics.mean(not x.loses for x in each)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    say = functools.partial(print, flush=True)
    for x in timings(args.names, args.sizes, args.threads):
        times = f"{1e6 * x.ours:10.1f} µs, NumPy {1e6 * x.numpy:10.1f} µs"
        say(f"{x.name:26}{x.size:>11,} {times} {x.speed:6.2f}{'  loses' * x.loses}")


if __name__ == "__main__":
    main()
