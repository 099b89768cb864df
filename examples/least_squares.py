"""Fits a line to rows that start on a ps, with half of the work on each of two workers.

It starts a cluster on this machine, unless FARHAND_COORDINATOR names one, such as that of
docker-compose.yml. The result is the same wherever the tasks are.
"""

import contextlib
import os

import numpy as np

import farhand as fh

TASKS = {"worker": 2, "ps": 1}
PS = "/job:ps/task:0"
WORKERS = ["/job:worker/task:0", "/job:worker/task:1"]
ROWS = 400_000
TRUE_WEIGHTS = [2.0, -3.0, 0.5, 1.0]


def make_table():
    """Returns rows of inputs, each followed by its noisy output."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(ROWS, len(TRUE_WEIGHTS)))
    return np.column_stack([inputs, inputs @ TRUE_WEIGHTS + rng.normal(size=ROWS)])


def fit(table):
    """Solves the normal equations. The shards go straight from the ps to the workers."""
    shards = [table[half::2].to_device(worker) for half, worker in enumerate(WORKERS)]
    products = sum((shard.T @ shard).to_device(PS) for shard in shards)
    return fh.linalg.solve(products[:-1, :-1], products[:-1, -1])


def main():
    address = os.environ.get("FARHAND_COORDINATOR")
    cluster = contextlib.nullcontext(address) if address else fh.LocalCluster(TASKS)
    with cluster as target, fh.connect(target) as session:
        session.manager.coordination_agent.wait_for_all_tasks(TASKS, timeout=120)
        table = fh.asarray(make_table(), device=PS)
        weights = fit(table)
        errors = (table[:, :-1] @ weights - table[:, -1]).numpy()
        print("weights:", *(f"{weight:.6f}" for weight in weights.tolist()))
        print(f"root mean square error: {np.sqrt(np.mean(errors**2)):.6f}")


if __name__ == "__main__":
    main()
