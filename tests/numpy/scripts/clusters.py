"""Groups points by k-means, and tabulates the groups."""

import numpy as np

index = np.arange(90)
truth = index % 3
blobs = np.array([[0, 0], [4, 1], [1, 5]], dtype=np.float64)
points = blobs[truth] + np.stack([np.sin(index * 1.7), np.cos(index * 2.3)], axis=1)

centres = points[:3].copy()
for _ in range(4):
    labels = np.argmin(((points[:, None] - centres) ** 2).sum(-1), axis=1)
    sums = np.zeros_like(centres)
    np.add.at(sums, labels, points)
    centres = sums / np.bincount(labels)[:, None]

reach = np.zeros(3)
np.maximum.at(reach, labels, np.linalg.norm(points - centres[labels], axis=1))
cells, counts = np.unique(np.floor(points / 2).astype(int), axis=0, return_counts=True)
density, _, _ = np.histogram2d(points[:, 0], points[:, 1], bins=4, density=True)
order = np.lexsort((points[:, 0], labels))
sizes = np.select([reach < 1, reach < 2], [0, 1], default=2)
results = centres, reach, cells, counts, density, order, sizes, np.cov(points, rowvar=False)
