"""The programs. Each makes its inputs, and a function of them that returns a checksum.

`shrink` divides the sides of the large arrays, which stay even, as JAX needs them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from benchmarks.arrays.system import ArraySystem, Problem, Program

Rng: TypeAlias = "np.random.Generator"
Maker: TypeAlias = Callable[[Rng, int], Problem]

PROGRAMS: dict[str, Program] = {}


def program(title: str, tolerance: float) -> Callable[[Maker], Maker]:
    def register(make: Maker) -> Maker:
        PROGRAMS[make.__name__] = Program(make, title, tolerance)
        return make

    return register


def probe(xp: Any, y: Any, left: Any, right: Any) -> Any:
    """|left @ y @ right|. Unlike a sum, it changes when a block of y is in the wrong place."""
    return xp.abs(xp.sum(left * (y @ right)))


def vectors(rng: Rng, n: int, dtype: Any) -> Any:
    return [rng.standard_normal(n).astype(dtype) for _ in range(2)]


@program("20 Jacobi steps, 4096²", 1e-9)
def stencil(rng: Rng, shrink: int) -> Problem:
    n = 4096 // shrink
    inputs = [rng.random((n, n))], vectors(rng, n, np.float64)

    def work(on: ArraySystem, u: Any, left: Any, right: Any) -> float:
        xp = on.xp

        @on.stage
        def step(u: Any) -> Any:
            inner = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
            rows = xp.concatenate([u[1:-1, :1], inner, u[1:-1, -1:]], axis=1)
            return xp.concatenate([u[:1], rows, u[-1:]], axis=0)

        for _ in range(20):
            u = step(u)
        return on.read(probe(xp, u, left, right))

    return Problem(*inputs, work)


@program("an elementwise chain and its sum, 16M", 1e-9)
def pricing(rng: Rng, shrink: int) -> Problem:
    n = 16_000_000 // shrink**2
    inputs = [rng.uniform(5, 30, n), rng.uniform(1, 100, n), rng.uniform(0.25, 10, n)], []

    def work(on: ArraySystem, *options: Any) -> float:
        xp, rate, sigma = on.xp, 0.02, 0.3

        def cdf(d: Any) -> Any:
            return 0.5 * (1.0 + xp.tanh(0.7978845608 * (d + 0.044715 * d * d * d)))

        @on.stage
        def total(spot: Any, strike: Any, years: Any) -> Any:
            spread = sigma * xp.sqrt(years)
            d1 = (xp.log(spot / strike) + (rate + 0.5 * sigma**2) * years) / spread
            return xp.sum(spot * cdf(d1) - strike * xp.exp(-rate * years) * cdf(d1 - spread))

        return on.read(total(*options))

    return Problem(*inputs, work)


@program("1M by 32, 5 rounds", 1e-3)
def kmeans(rng: Rng, shrink: int) -> Problem:
    n, k = 1_000_000 // shrink**2, 16
    true = rng.standard_normal((k, 32), np.float32)
    points = true[rng.integers(k, size=n)] + rng.standard_normal((n, 32), np.float32)
    inputs = [points], [true + rng.standard_normal((k, 32), np.float32), np.arange(k)]

    def work(on: ArraySystem, x: Any, centres: Any, ids: Any) -> float:
        xp = on.xp

        @on.stage
        def step(centres: Any, x: Any, ids: Any) -> Any:
            nearest = xp.argmin(xp.sum(centres * centres, axis=1) - 2.0 * (x @ centres.T), axis=1)
            member = xp.astype(nearest[:, None] == ids, xp.float32)
            return (member.T @ x) / xp.sum(member, axis=0)[:, None]

        for _ in range(5):
            centres = step(centres, x, ids)
        return on.read(xp.sum(centres * centres))

    return Problem(*inputs, work)


@program("500k by 64, 10 steps", 1e-9)
def logistic(rng: Rng, shrink: int) -> Problem:
    n = 500_000 // shrink**2 // 2 * 2
    x = rng.standard_normal((n, 64))
    inputs = (
        [x, (x @ rng.standard_normal(64) + rng.standard_normal(n) > 0).astype(np.float64)],
        [np.zeros(64)],
    )

    def work(on: ArraySystem, x: Any, y: Any, w: Any) -> float:
        xp = on.xp

        @on.stage
        def step(w: Any, x: Any, y: Any) -> Any:
            p = 1.0 / (1.0 + xp.exp(-(x @ w)))
            return w - (x.T @ (p - y)) / n

        for _ in range(10):
            w = step(w, x, y)
        return on.read(xp.sum(w * w))

    return Problem(*inputs, work)


@program("6000², 20 rounds with a read each", 1e-8)
def cg(rng: Rng, shrink: int) -> Problem:
    n = 6000 // shrink // 2 * 2
    a = rng.standard_normal((n, n))
    a = a + a.T
    # It is positive definite, and not yet solved after 20 rounds.
    a[np.diag_indices(n)] += 1.1 * math.sqrt(8 * n)
    inputs = [a], [rng.standard_normal(n), np.zeros(n)]

    def work(on: ArraySystem, a: Any, b: Any, x: Any) -> float:
        xp = on.xp

        @on.stage
        def step(x: Any, r: Any, p: Any, rr: Any, a: Any) -> Any:
            ap = a @ p
            alpha = rr / xp.sum(p * ap)
            r = r - alpha * ap
            new = xp.sum(r * r)
            return x + alpha * p, r, r + (new / rr) * p, new

        r, p, rr = b, b, xp.sum(b * b)
        for _ in range(20):
            x, r, p, rr = step(x, r, p, rr, a)
            if on.read(rr) < 1e-30:
                break
        return on.read(xp.sum(x * b))

    return Problem(*inputs, work)


@program("4096², float32", 1e-3)
def matmul(rng: Rng, shrink: int) -> Problem:
    n = 4096 // shrink
    inputs = (
        [rng.standard_normal((n, n), np.float32) for _ in range(2)],
        vectors(rng, n, np.float32),
    )

    def work(on: ArraySystem, a: Any, b: Any, left: Any, right: Any) -> float:
        return on.read(probe(on.xp, on.stage(lambda a, b: a @ b)(a, b), left, right))

    return Problem(*inputs, work)


@program("500k by 64", 1e-8)
def svd(rng: Rng, shrink: int) -> Problem:
    n = 500_000 // shrink**2 // 2 * 2
    inputs = [rng.standard_normal((n, 64)), rng.standard_normal(n)], [rng.standard_normal(64)]

    def work(on: ArraySystem, x: Any, left: Any, right: Any) -> float:
        xp = on.xp
        u, s, vt = on.stage(lambda x: tuple(xp.linalg.svd(x, full_matrices=False)))(x)
        # This is the same whichever signs u and vt have.
        return on.read(xp.sum(s) + probe(xp, u, left, s * (vt @ right)))

    return Problem(*inputs, work)


@program("16M", 1e-8)
def sort(rng: Rng, shrink: int) -> Problem:
    inputs = [rng.standard_normal(16_000_000 // shrink**2)], []

    def work(on: ArraySystem, x: Any) -> float:
        return on.read(on.xp.sum(on.stage(lambda x: on.xp.sort(x))(x) * x))

    return Problem(*inputs, work)


@program("4096², complex64", 1e-3)
def fft2(rng: Rng, shrink: int) -> Problem:
    n = 4096 // shrink
    inputs = (
        [rng.standard_normal((n, 2 * n), np.float32).view(np.complex64)],
        vectors(rng, n, np.complex64),
    )

    def work(on: ArraySystem, x: Any, left: Any, right: Any) -> float:
        return on.read(probe(on.xp, on.stage(lambda x: on.xp.fft.fft2(x))(x), left, right))

    return Problem(*inputs, work)


@program("`x + x.T`, 8192²", 1e-3)
def transpose(rng: Rng, shrink: int) -> Problem:
    n = 8192 // shrink
    inputs = [rng.standard_normal((n, n), np.float32)], vectors(rng, n, np.float32)

    def work(on: ArraySystem, x: Any, left: Any, right: Any) -> float:
        return on.read(probe(on.xp, on.stage(lambda x: x + x.T)(x), left, right))

    return Problem(*inputs, work)


@program("1,000 dependent adds", 1e-9)
def small(rng: Rng, shrink: int) -> Problem:
    inputs = [], [rng.random(1000), rng.random(1000)]

    def work(on: ArraySystem, x: Any, y: Any) -> float:
        @on.stage
        def chain(x: Any, y: Any) -> Any:
            for _ in range(1000):
                x = x + y
            return x

        return on.read(on.xp.sum(chain(x, y)))

    return Problem(*inputs, work)


@program("160 in-place steps, 350²", 1e-9)
def jacobi(rng: Rng, shrink: int) -> Problem:
    def work(on: ArraySystem, start: Any) -> float:
        a, b = start.copy(), start.copy()
        for _ in range(160):
            b[1:-1, 1:-1] = 0.2 * (
                a[1:-1, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1]
            )
            a, b = b, a
        return on.read(on.xp.sum(a * start))

    return Problem([rng.random((350, 350))], [], work)


@program("100 in-place steps, 40³", 1e-9)
def heat(rng: Rng, shrink: int) -> Problem:
    def work(on: ArraySystem, start: Any) -> float:
        a, b, i = start.copy(), start.copy(), slice(1, -1)
        for _ in range(100):
            b[i, i, i] = (
                0.125 * (a[2:, i, i] - 2.0 * a[i, i, i] + a[:-2, i, i])
                + 0.125 * (a[i, 2:, i] - 2.0 * a[i, i, i] + a[i, :-2, i])
                + 0.125 * (a[i, i, 2:] - 2.0 * a[i, i, i] + a[i, i, :-2])
                + a[i, i, i]
            )
            a, b = b, a
        return on.read(on.xp.sum(a * start))

    return Problem([rng.random((40, 40, 40))], [], work)
