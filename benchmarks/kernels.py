"""Large kernels on one worker that has every core, beside local NumPy and TensorFlow."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.harness import W0, Report, apart, in_turns, isolate, median_seconds
from benchmarks.peers import tensorflow

SIDE = 2048
LENGTH = 32 << 20
REPEATS = 15

MATMUL = "matmul, 2048² float32 (ms)"
ELEMENTWISE = "tanh(x) * y + z, 32M float32 (ms)"
SUM = "sum, 32M float32 (ms)"
TARGETS = {MATMUL: 1.1, ELEMENTWISE: 0.75, SUM: 0.75}


def measure(
    place: Callable[[Any], Any], tanh: Callable[[Any], Any], total: Callable[[Any], Any]
) -> dict[str, float]:
    """Times each work until one element of its result has reached this process."""
    rng = np.random.default_rng(0)
    a, b = (place(rng.standard_normal((SIDE, SIDE), np.float32)) for _ in range(2))
    x, y, z = (place(rng.standard_normal(LENGTH, np.float32)) for _ in range(3))
    works = {
        SUM: lambda: float(total(x)),
        ELEMENTWISE: lambda: float((tanh(x) * y + z)[0]),
        # Last, since BLAS threads go on spinning for a while after their work is done.
        MATMUL: lambda: float((a @ b)[0, 0]),
    }
    return {name: 1e3 * median_seconds(work, REPEATS) for name, work in works.items()}


def on_numpy() -> dict[str, float]:
    return measure(np.asarray, np.tanh, np.sum)


def on_farhand() -> dict[str, float]:
    import farhand as fh

    with fh.LocalCluster(1) as cluster, fh.connect(cluster), fh.device(W0):
        return measure(fh.asarray, fh.tanh, fh.sum)


def on_tensorflow() -> dict[str, float]:
    with tensorflow.cluster(1) as (tf, _), tf.device(W0):
        return measure(tf.identity, tf.tanh, tf.reduce_sum)


def main() -> None:
    isolate()
    ours, numpy, theirs = in_turns(
        lambda: apart(on_farhand), lambda: apart(on_numpy), lambda: apart(on_tensorflow)
    )
    report = Report(f"Kernels, on {os.cpu_count()} cores")
    for work, target in TARGETS.items():
        report.add(work, ours[work], numpy[work], "local NumPy", at_most=target)
        report.add(work, ours[work], theirs[work], "TensorFlow")
    report.show()


if __name__ == "__main__":
    main()
