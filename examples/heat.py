"""Spreads heat through a plate that several workers hold.

It is plain NumPy code. The mesh cuts the plate into strips, and at each step only the rows at
their edges go from worker to worker. Nothing waits until the end.

    python examples/heat.py
"""

import numpy

import farhand as fh
import farhand.numpy as np

SIZE = 400
STEPS = 500
RATE = 0.2  # stable up to 0.25


def simulate(u, steps):
    """Works in place, on a tensor or a NumPy array. The outer cells don't change."""
    for _ in range(steps):
        neighbours = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u[1:-1, 1:-1] += RATE * (neighbours - 4 * u[1:-1, 1:-1])
    return u


def main():
    middle = SIZE // 2
    with fh.LocalCluster(2) as cluster, fh.connect(cluster) as session, fh.Mesh(session.devices()):
        plate = np.zeros((SIZE, SIZE))
        plate[middle - 20 : middle, middle - 20 : middle] = 100  # hot, right beside the cut
        start = plate.numpy()
        simulate(plate, STEPS)
        print(f"hottest point after {STEPS} steps: {plate.max():.1f}")
        print(f"share of the heat that crossed the cut: {plate[middle:].sum() / plate.sum():.1%}")
        difference = numpy.abs(plate.numpy() - simulate(start, STEPS)).max()
    print(f"largest difference from NumPy on the whole plate: {difference:.1e}")


if __name__ == "__main__":
    main()
