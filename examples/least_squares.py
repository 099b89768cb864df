"""Fits a line to rows that no one worker has all of, in plain NumPy code on a mesh.

It starts a cluster on this machine, unless FARHAND_COORDINATOR names one, such as that of
docker-compose.yml. The result is the same wherever the tasks are.
"""

import contextlib
import os

import farhand as fh
import farhand.numpy as np

TASKS = {"worker": 2, "ps": 1}
ROWS = 400_000
TRUE_WEIGHTS = [2.0, -3.0, 0.5, 1.0]


def make_rows():
    """Returns inputs and their noisy outputs. A seed gives the same numbers on any mesh."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS, len(TRUE_WEIGHTS)))
    return x, x @ np.array(TRUE_WEIGHTS) + rng.normal(size=ROWS)


def main():
    address = os.environ.get("FARHAND_COORDINATOR")
    cluster = contextlib.nullcontext(address) if address else fh.LocalCluster(TASKS)
    with cluster as target, fh.connect(target) as session:
        session.manager.coordination_agent.wait_for_all_tasks(TASKS, timeout=120)
        with fh.Mesh(session.devices()):
            x, y = make_rows()
            weights, *_ = np.linalg.lstsq(x, y)
            print("weights:", *(f"{weight:.6f}" for weight in weights.tolist()))
            print(f"root mean square error: {np.sqrt(np.mean((x @ weights - y) ** 2)):.6f}")


if __name__ == "__main__":
    main()
