"""Finds clusters by k-means, in plain NumPy code on a mesh of workers.

The points are drawn where they will stay. Each round, only sums pass between the workers.

    python examples/kmeans.py
"""

import farhand as fh
import farhand.numpy as np

POINTS = 200_000
TRUE_CENTRES = [[-4.0, 0.0], [0.0, 5.0], [1.0, -4.0], [5.0, 1.0]]
MAX_ROUNDS = 100


def kmeans(points, centres):
    """Moves `centres` until they settle. Returns them, and how many rounds that took."""
    rounds, is_moving = 0, True
    while is_moving and rounds < MAX_ROUNDS:
        # A point's own squared length is the same for every centre, so it is left out.
        nearest = np.argmin(np.sum(centres**2, axis=1) - 2 * points @ centres.T, axis=1)
        is_member = nearest == np.arange(len(centres))[:, None]
        count = is_member.sum(axis=1, keepdims=True)
        previous, centres = centres, np.where(count > 0, is_member @ points / count, centres)
        is_moving = bool(np.any(centres != previous))  # the only line that waits
        rounds += 1
    return centres, rounds


def main():
    with fh.LocalCluster(2) as cluster, fh.connect(cluster) as session, fh.Mesh(session.devices()):
        rng = np.random.default_rng(0)
        points = rng.choice(TRUE_CENTRES, POINTS) + rng.normal(size=(POINTS, 2))
        centres, rounds = kmeans(points, points[: len(TRUE_CENTRES)])
        print(f"after {rounds} rounds:")
        for x, y in sorted(centres.tolist()):
            print(f"{x:6.2f} {y:6.2f}")


if __name__ == "__main__":
    main()
