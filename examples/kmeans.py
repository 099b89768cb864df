"""Finds clusters by k-means, with half of the points on each of two workers.

The points never move. Each round, only the centres and their sums pass between the workers.

    python examples/kmeans.py
"""

import numpy as np

import farhand as fh

POINTS = 200_000
TRUE_CENTRES = np.array([[-4.0, 0.0], [0.0, 5.0], [1.0, -4.0], [5.0, 1.0]])
MAX_ROUNDS = 100


def tally(points, centres):
    """Returns the sum and the count of the points nearest to each centre."""
    with fh.device(points.device):
        # A point's own squared length is the same for every centre, so it is left out.
        nearest = fh.argmin(fh.sum(centres**2, axis=1) - 2 * points @ centres.T, axis=1)
        is_member = nearest == fh.arange(len(centres))[:, None]
        return is_member @ points, fh.sum(is_member, axis=1, keepdims=True)


def kmeans(shards, centres):
    """Moves `centres` until they settle. Returns them, and how many rounds that took."""
    centres = fh.asarray(centres, device=shards[0].device)
    rounds, is_moving = 0, True
    while is_moving and rounds < MAX_ROUNDS:
        # These return at once, so the workers tally at the same time.
        sums, counts = zip(*(tally(shard, centres) for shard in shards), strict=True)
        with fh.device(centres.device):
            total, count = sum(sums), sum(counts)
            previous, centres = centres, fh.where(count > 0, total / count, centres)
        is_moving = bool(fh.any(centres != previous))  # the only line that waits
        rounds += 1
    return centres, rounds


def main():
    rng = np.random.default_rng(0)
    points = rng.choice(TRUE_CENTRES, POINTS) + rng.normal(size=(POINTS, 2))
    with fh.LocalCluster(2) as cluster, fh.connect(cluster) as session:
        halves = zip(np.array_split(points, 2), session.devices(), strict=True)
        shards = [fh.asarray(half, device=device) for half, device in halves]
        centres, rounds = kmeans(shards, points[: len(TRUE_CENTRES)])
        print(f"after {rounds} rounds:")
        for x, y in sorted(centres.tolist()):
            print(f"{x:6.2f} {y:6.2f}")


if __name__ == "__main__":
    main()
