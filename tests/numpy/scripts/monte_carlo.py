"""The price and the risk of an option on a share that jumps."""

import numpy as np

TOLERANCE = 0.06  # a seed gives other numbers than NumPy's

rng = np.random.default_rng(2024)
paths, steps, rate, volatility = 40_000, 4, 0.03, 0.2
dt = 1 / steps
jumps = rng.poisson(0.5 * dt, (paths, steps)) * rng.laplace(-0.05, 0.05, (paths, steps))
moves = (rate - volatility**2 / 2) * dt + volatility * np.sqrt(dt) * rng.standard_normal(
    jumps.shape
)
prices = 100 * np.exp(np.cumsum(moves + jumps, axis=1))
payoff = np.maximum(prices.mean(axis=1) - 100, 0)
drawdown = np.max(1 - prices / np.maximum.accumulate(prices, axis=1), axis=1)

np.random.seed(1)
darts = np.random.rand(paths, 2)
circle = 4 * np.count_nonzero(np.sum(darts**2, axis=1) < 1) / paths
results = (
    np.exp(-rate) * payoff.mean(),
    np.percentile(prices[:, -1], [5, 50]),
    drawdown.mean(),
    circle,
)
