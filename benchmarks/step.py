"""An eager training step on a worker, beside TensorFlow's and local NumPy's.

The model is an MLP of 64-128-128-10 with tanh, on a batch of 64 in float32. A step is the squared
error under a tape, its gradients and SGD. The loss is read once in 50 steps.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.harness import W0, Report, apart, isolate, median_seconds
from benchmarks.peers import tensorflow

SIZES = (64, 128, 128, 10)
BATCH = 64
RATE = 0.01
STEPS_PER_READ = 50


def problem() -> tuple[Any, Any, list[Any]]:
    """Returns the inputs, the targets, and each layer's weights and bias."""
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((BATCH, size), np.float32) for size in (SIZES[0], SIZES[-1]))
    weights = []
    for inputs, outputs in itertools.pairwise(SIZES):
        weights.append(rng.standard_normal((inputs, outputs), np.float32) / inputs**0.5)
        weights.append(np.zeros(outputs, np.float32))
    return x, y, weights


def measure(step: Callable[[], Any], reads: int) -> dict[str, float]:
    """Returns the steps per second, and the loss at the first read for the sides to compare."""
    losses = []

    def run() -> None:
        for _ in range(reads):
            for _ in range(STEPS_PER_READ):
                loss = step()
            losses.append(float(loss))

    return {"rate": reads * STEPS_PER_READ / median_seconds(run), "loss": losses[0]}


def taped_step(xp: Any, mean: Any, x: Any, y: Any, weights: list[Any], descend: Any) -> Any:
    w1, b1, w2, b2, w3, b3 = weights
    with xp.GradientTape() as tape:
        hidden = xp.tanh(xp.tanh(x @ w1 + b1) @ w2 + b2)
        loss = mean(xp.square(hidden @ w3 + b3 - y))
    descend(zip(tape.gradient(loss, weights), weights, strict=True))
    return loss


def subtract_gradients(pairs: Any) -> None:
    for gradient, variable in pairs:
        variable.assign_sub(RATE * gradient)


def on_farhand(with_optimizer: bool) -> dict[str, float]:
    import farhand as fh

    x, y, arrays = problem()
    descend = fh.optim.SGD(RATE).apply_gradients if with_optimizer else subtract_gradients
    with fh.LocalCluster(2) as cluster, fh.connect(cluster), fh.device(W0):
        x, y, weights = fh.asarray(x), fh.asarray(y), [fh.Variable(array) for array in arrays]
        return measure(lambda: taped_step(fh, fh.mean, x, y, weights, descend), reads=20)


def on_tensorflow(synchronous: bool) -> dict[str, float]:
    x, y, arrays = problem()
    with tensorflow.cluster(synchronous=synchronous) as (tf, _), tf.device(W0):
        x, y, weights = tf.identity(x), tf.identity(y), [tf.Variable(array) for array in arrays]
        return measure(
            lambda: taped_step(tf, tf.reduce_mean, x, y, weights, subtract_gradients), reads=2
        )


def on_numpy() -> dict[str, float]:
    x, y, weights = problem()
    w1, b1, w2, b2, w3, b3 = weights

    def step() -> Any:
        h1 = np.tanh(x @ w1 + b1)
        h2 = np.tanh(h1 @ w2 + b2)
        error = h2 @ w3 + b3 - y
        g3 = error * (2 / error.size)
        g2 = (g3 @ w3.T) * (1 - h2 * h2)
        g1 = (g2 @ w2.T) * (1 - h1 * h1)
        gradients = x.T @ g1, g1.sum(0), h1.T @ g2, g2.sum(0), h2.T @ g3, g3.sum(0)
        for array, gradient in zip(weights, gradients, strict=True):
            array -= RATE * gradient
        return np.mean(np.square(error))

    return measure(step, reads=20)


def main() -> None:
    isolate()
    ours, by_hand = apart(on_farhand, True), apart(on_farhand, False)
    modes = [apart(on_tensorflow, synchronous) for synchronous in (False, True)]
    local = apart(on_numpy)
    losses = [side["loss"] for side in (ours, by_hand, *modes)]
    assert np.allclose(losses, local["loss"], rtol=1e-4), f"the sides trained apart: {losses}"

    theirs = max(mode["rate"] for mode in modes)
    report = Report("Eager training step")
    report.add("step, optim.SGD (steps/s)", ours["rate"], theirs, "TensorFlow", at_least=15)
    report.add("step, assign_sub (steps/s)", by_hand["rate"], theirs, "TensorFlow", at_least=15)
    report.add("step, optim.SGD (steps/s)", ours["rate"], local["rate"], "local NumPy")
    report.show()


if __name__ == "__main__":
    main()
