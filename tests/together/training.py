"""Least squares with Adam: data-parallel in Farhand, and on the whole batch in NumPy."""

import numpy as np

import farhand as fh
from farhand import collectives

RATE = 0.1
_rng = np.random.default_rng(0)
X, Y = _rng.normal(size=(12, 3)), _rng.normal(size=12)


def weights_after(steps):
    w, mean, square = np.zeros((3, 3))
    for step in range(1, steps + 1):
        gradient = 2 * X.T @ (X @ w - Y) / len(X)
        mean = 0.9 * mean + 0.1 * gradient
        square = 0.999 * square + 0.001 * gradient**2
        w = w - RATE * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    return w


class Training:
    """With a list of devices it is data-parallel. `step` is traced unless `traced` is false."""

    def __init__(self, where, folder=None, *, traced=True):
        if isinstance(where, list):
            self.device = fh.ParallelDevice(where)
            self.batch = [self.device.pack(np.split(data, len(where))) for data in (X, Y)]
        else:
            self.device = where
            self.batch = [fh.asarray(data, device=where) for data in (X, Y)]
        self.w = w = fh.Variable(np.zeros(3), device=self.device)
        self.optimizer = optimizer = fh.optim.Adam(RATE)
        if folder:
            self.checkpoint = fh.Checkpoint(folder, {"w": w}, optimizer=optimizer)

        def step(x, y):
            with fh.GradientTape() as tape:
                loss = fh.mean((x @ w - y) ** 2)
            optimizer.apply(collectives.all_reduce(tape.gradient(loss, w), "mean"), w)
            return loss

        self.step = fh.function(step) if traced else step

    def run(self, steps):
        for _ in range(steps):
            loss = self.step(*self.batch)
        return loss

    def assert_has_taken(self, steps):
        for w in components(self.w):
            np.testing.assert_allclose(w, weights_after(steps), rtol=1e-9)


def components(x):
    """Returns the NumPy value of each component of `x`. An ordinary tensor has one."""
    is_parallel = isinstance(x.device, fh.ParallelDevice)
    return fh.fetch(list(x.device.unpack(x)) if is_parallel else [x])
