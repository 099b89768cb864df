"""Ranks the nodes of a graph, finds its shortest paths and spreads an epidemic over it."""

import numpy as np

n = 20
source = np.repeat(np.arange(n), 2)
target = (source * np.resize([3, 7], 2 * n) + np.resize([1, 4], 2 * n)) % n
links = np.zeros((n, n), dtype=bool)
links[source, target] = True

walk = np.divide(links, links.sum(1, keepdims=True), out=np.zeros((n, n)), where=links)
rank = np.linalg.solve(np.identity(n) - 0.85 * walk.T, np.full(n, 0.15 / n))

hops = np.where(links, 1.0, np.inf)
np.fill_diagonal(hops, 0)
for _ in range(3):
    hops = np.minimum.reduce(hops[:, :, None] + hops, axis=1)

ill = np.r_[1.0, np.zeros(n - 1)]
history = [ill]
for _ in range(6):
    history.append(ill := ill + 0.4 * (1 - ill) * (ill @ walk) - 0.1 * ill)

unreached = np.setdiff1d(np.arange(n), np.nonzero(hops[0] <= 2)[0])
results = rank, hops, np.vstack(history), unreached, np.block([[walk, rank[:, None]]])
