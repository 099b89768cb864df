"""Spreads heat through a plate that is cut into strips, one on each worker.

A strip has a halo: a copy of the nearest row of each neighbour. After every step those rows go
straight from worker to worker, and nothing waits until the end.

    python examples/heat.py
"""

import itertools

import numpy as np

import farhand as fh

SIZE = 400
STEPS = 500
RATE = 0.2  # stable up to 0.25


def diffuse(u):
    """Takes one step in place, on a tensor or a NumPy array. The outer cells don't change."""
    neighbours = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    u[1:-1, 1:-1] += RATE * (neighbours - 4 * u[1:-1, 1:-1])


def simulate(plate, devices, steps):
    """Returns the temperatures of `plate` after `steps`."""
    shares = np.array_split(range(1, len(plate) - 1), len(devices))
    strips = [
        fh.asarray(plate[rows[0] - 1 : rows[-1] + 2], device=device)
        for rows, device in zip(shares, devices, strict=True)
    ]
    for _ in range(steps):
        for strip in strips:
            diffuse(strip)
        for upper, lower in itertools.pairwise(strips):
            upper[-1], lower[0] = lower[1], upper[-2]
    return np.vstack([plate[:1], *fh.fetch([strip[1:-1] for strip in strips]), plate[-1:]])


def main():
    middle = SIZE // 2
    plate = np.zeros((SIZE, SIZE))
    plate[middle - 20 : middle, middle - 20 : middle] = 100  # a hot square, right beside the cut
    with fh.LocalCluster(2) as cluster, fh.connect(cluster) as session:
        result = simulate(plate, session.devices(), STEPS)
    print(f"hottest point after {STEPS} steps: {result.max():.1f}")
    print(f"share of the heat that crossed the cut: {result[middle:].sum() / result.sum():.1%}")

    for _ in range(STEPS):
        diffuse(plate)
    print(f"largest difference from NumPy on the whole plate: {abs(result - plate).max():.1e}")


if __name__ == "__main__":
    main()
