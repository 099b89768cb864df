"""The training step: a 64-128-128-10 network with tanh, in float32, with squared error and SGD."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

SIZES = (64, 128, 128, 10)
RATE = 0.01


class Problem(NamedTuple):
    x: Any
    y: Any
    weights: list[Any]  # each layer's matrix, and then its bias


def problem(batch: int) -> Problem:
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((batch, size), np.float32) for size in (SIZES[0], SIZES[-1]))
    weights = []
    for inputs, outputs in itertools.pairwise(SIZES):
        weights.append(rng.standard_normal((inputs, outputs), np.float32) / inputs**0.5)
        weights.append(np.zeros(outputs, np.float32))
    return Problem(x, y, weights)


def loss(xp: Any, x: Any, y: Any, weights: list[Any]) -> Any:
    """Computes the loss with the functions of the array library `xp`."""
    w1, b1, w2, b2, w3, b3 = weights
    hidden = xp.tanh(xp.tanh(x @ w1 + b1) @ w2 + b2)
    return xp.mean(xp.square(hidden @ w3 + b3 - y))


def subtract_gradients(pairs: Iterable[tuple[Any, Any]]) -> None:
    for gradient, variable in pairs:
        variable.assign_sub(RATE * gradient)


def taped_step(xp: Any, x: Any, y: Any, weights: list[Any], descend: Callable[..., Any]) -> Any:
    with xp.GradientTape() as tape:
        value = loss(xp, x, y, weights)
    descend(zip(tape.gradient(value, weights), weights, strict=True))
    return value


def numpy_step(x: Any, y: Any, weights: list[Any]) -> Any:
    """The same step with its gradients written out, for the systems that have no tape."""
    w1, b1, w2, b2, w3, b3 = weights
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
