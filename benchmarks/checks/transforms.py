"""Per-example gradients, and the gradient of a long recurrent loop, beside torch.

`python -m benchmarks.checks.transforms` prints the times. Farhand's work runs on a worker, and each
figure includes the wait for it.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

import farhand as fh
from benchmarks.timing import FULL, Effort, median_seconds

EXAMPLES, WIDTHS = 256, (64, 128, 10)
STEPS, BATCH, HIDDEN = 400, 16, 64

WORKS = {
    "per-example, traced": "per-example",
    "per-example, eager": "per-example",
    "RNN, while_loop": "RNN",
    "RNN, scan": "RNN",
    "RNN, traced for loop": "RNN",
    "RNN, eager for loop": "RNN",
}
"""For each of Farhand's figures, the one of torch's that it is compared with."""

Works = dict[str, Callable[[], Any]]


def _data(effort: Effort) -> list[Any]:
    rng, (inputs, hidden, outputs) = np.random.default_rng(0), WIDTHS
    count, steps = effort.sized(EXAMPLES), effort.sized(STEPS)
    shapes = [(count, inputs), (count, outputs), (HIDDEN, HIDDEN), (steps, BATCH, HIDDEN)]
    shapes += [(inputs, hidden), (hidden,), (hidden, outputs), (outputs,)]
    return [rng.standard_normal(shape, np.float32) / 16 for shape in shapes]


def _mlp(xp: Any, weights: list[Any], x: Any, y: Any) -> Any:
    first, shift, second, bias = weights
    return ((xp.tanh(x @ first + shift) @ second + bias - y) ** 2).sum()


def _for_loop(xp: Any, w: Any, xs: Any) -> Any:
    h, out = xp.zeros_like(xs[0]), []
    for x in xs:
        h = xp.tanh(h @ w + x)
        out.append(h)
    return xp.stack(out).sum()


def _while_loop(w: fh.Tensor, xs: fh.Tensor) -> Any:
    def body(t: fh.Tensor, h: fh.Tensor, out: fh.Tensor) -> Any:
        out[t] = h = fh.tanh(h @ w + xs[t])
        return t + 1, h, out

    start = 0, fh.zeros_like(xs[0]), fh.zeros_like(xs)
    return fh.while_loop(lambda t, *_: t < len(xs), body, start)[2].sum()


def _scan(w: fh.Tensor, xs: fh.Tensor) -> Any:
    return fh.scan(lambda h, x: (fh.tanh(h @ w + x),) * 2, fh.zeros_like(xs[0]), xs)[1].sum()


def _ours(data: list[Any]) -> Works:
    x, y, w, xs, *weights = map(fh.asarray, data)
    each = fh.vmap(fh.grad(functools.partial(_mlp, fh)), (None, 0, 0))
    unrolled = fh.grad(functools.partial(_for_loop, fh))
    return {
        "per-example, traced": functools.partial(fh.function(each), weights, x, y),
        "per-example, eager": functools.partial(each, weights, x, y),
        "RNN, while_loop": functools.partial(fh.function(fh.grad(_while_loop)), w, xs),
        "RNN, scan": functools.partial(fh.function(fh.grad(_scan)), w, xs),
        "RNN, traced for loop": functools.partial(fh.function(unrolled), w, xs),
        "RNN, eager for loop": functools.partial(unrolled, w, xs),
    }


def _torchs(data: list[Any]) -> Works:
    if importlib.util.find_spec("torch") is None:
        return {}
    import torch

    x, y, w, xs, *weights = map(torch.from_numpy, data)
    each = torch.func.vmap(torch.func.grad(functools.partial(_mlp, torch)), (None, 0, 0))
    w.requires_grad_()
    return {
        "per-example": functools.partial(each, weights, x, y),
        "RNN": lambda: torch.autograd.grad(_for_loop(torch, w, xs), w),
    }


def _finished(session: fh.Session, work: Callable[[], Any]) -> Any:
    results = work()
    session.sync()
    return results


def measure(effort: Effort) -> dict[str, float]:
    """Returns milliseconds, for results that are checked against torch's."""
    data, figures = _data(effort), {}
    theirs = _torchs(data)
    with (
        fh.LocalCluster(1) as cluster,
        fh.connect(cluster) as session,
        fh.device("/job:worker/task:0"),
    ):
        for name, work in _ours(data).items():
            results = fh.tree_leaves(work())
            for found, wanted in zip(results, theirs.get(WORKS[name], list)(), strict=False):
                np.testing.assert_allclose(found.numpy(), wanted.numpy(), 1e-2, 1e-2)
            finished = functools.partial(_finished, session, work)
            figures[name] = 1e3 * median_seconds(finished, effort.budget / 3)
    for name, work in theirs.items():
        figures[name] = 1e3 * median_seconds(work, effort.budget / 3)
    return figures


if __name__ == "__main__":
    found = measure(FULL)
    print(f"{'ms':24}{'Farhand':>9}{'torch':>9}{'Ratio':>7}")
    for ours, torchs in WORKS.items():
        print(f"{ours:24}{found[ours]:9.1f}{found[torchs]:9.1f}{found[ours] / found[torchs]:7.2f}")
