"""Traced functions on a worker: the training step beside `tf.function`, and a fused chain.

The step is that of `benchmarks.step`. The chain is eight elementwise ops over 32M float32 values.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks.harness import W0, Report, apart, in_turns, isolate, median_seconds
from benchmarks.peers import tensorflow
from benchmarks.step import RATE, measure, on_numpy, problem, subtract_gradients, taped_step

CHAIN_LENGTH = 32 << 20


def step_on_farhand(with_optimizer: bool) -> dict[str, float]:
    import farhand as fh

    x, y, arrays = problem()
    descend = fh.optim.SGD(RATE).apply_gradients if with_optimizer else subtract_gradients
    with fh.LocalCluster(2) as cluster, fh.connect(cluster), fh.device(W0):
        x, y, weights = fh.asarray(x), fh.asarray(y), [fh.Variable(array) for array in arrays]
        step = fh.function(lambda x, y: taped_step(fh, fh.mean, x, y, weights, descend))
        return measure(lambda: step(x, y), reads=20)


def step_on_tensorflow(synchronous: bool) -> dict[str, float]:
    x, y, arrays = problem()
    with tensorflow.cluster(synchronous=synchronous) as (tf, _), tf.device(W0):
        x, y, weights = tf.identity(x), tf.identity(y), [tf.Variable(array) for array in arrays]
        step = tf.function(
            lambda x, y: taped_step(tf, tf.reduce_mean, x, y, weights, subtract_gradients)
        )
        return measure(lambda: step(x, y), reads=10)


def chain(xp: Any, x: Any, y: Any) -> Any:
    return xp.sqrt(xp.abs(xp.tanh(x * y + 0.5) * 2.0 - x)) + y


def chain_operands() -> list[Any]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(CHAIN_LENGTH, np.float32) for _ in range(2)]


def chain_on_farhand() -> dict[str, float]:
    import farhand as fh

    arrays = chain_operands()
    with fh.LocalCluster(1) as cluster, fh.connect(cluster), fh.device(W0):
        x, y = map(fh.asarray, arrays)
        fused = fh.function(lambda x, y: chain(fh, x, y))
        assert np.array_equal(fused(x, y).numpy(), chain(np, *arrays))
        return {
            "fused": median_seconds(lambda: fused(x, y).handle.wait(), 9),
            "eager": median_seconds(lambda: chain(fh, x, y).handle.wait(), 9),
        }


def chain_on_numpy() -> float:
    x, y = chain_operands()
    return median_seconds(lambda: chain(np, x, y), 9)


def main() -> None:
    isolate()
    ours, by_hand, *modes = in_turns(
        lambda: apart(step_on_farhand, True),
        lambda: apart(step_on_farhand, False),
        lambda: apart(step_on_tensorflow, False),
        lambda: apart(step_on_tensorflow, True),
    )
    local = apart(on_numpy)
    losses = [side["loss"] for side in (ours, by_hand, *modes)]
    assert np.allclose(losses, local["loss"], rtol=1e-4), f"the sides trained apart: {losses}"
    seconds, numpy_seconds = apart(chain_on_farhand), apart(chain_on_numpy)

    theirs = max(mode["rate"] for mode in modes)
    report = Report("Traced functions")
    report.add("step, optim.SGD (steps/s)", ours["rate"], theirs, "tf.function", at_least=2)
    report.add("step, assign_sub (steps/s)", by_hand["rate"], theirs, "tf.function", at_least=2)
    report.add("step, optim.SGD (steps/s)", ours["rate"], local["rate"], "local NumPy")
    fused = 1 / seconds["fused"]
    report.add("fused chain (runs/s)", fused, 1 / numpy_seconds, "local NumPy", at_least=2)
    report.add("fused chain (runs/s)", fused, 1 / seconds["eager"], "eager, on the worker")
    report.show()


if __name__ == "__main__":
    main()
