"""Solves Poisson's equation on a mesh twice, and kills a worker in the middle of the second time.

The solver knows nothing of that. It starts a cluster on this machine, unless `--on` says where.

    python examples/solver.py
"""

import argparse
import contextlib
import os
import signal
import subprocess
import time

import numpy as np

import farhand as fh

WORKERS = ["/job:worker/replica:0/task:0", "/job:worker/replica:0/task:1"]
VICTIM = WORKERS[1]
SIZE = 64


def laplacian(u):
    """Minus the Laplacian of a square whose edges are held at 0."""
    result = 4 * u
    result[1:] -= u[:-1]
    result[:-1] -= u[1:]
    result[:, 1:] -= u[:, :-1]
    result[:, :-1] -= u[:, 1:]
    return result


def solve(b, after_step=lambda step: None):
    """Conjugate gradients. Returns the solution and the number of steps."""
    x, residual, direction = 0 * b, b, b
    error, step = fh.sum(b * b), 0
    tolerance = 1e-14 * float(error)
    while error > tolerance:
        pushed = laplacian(direction)
        length = error / fh.sum(direction * pushed)
        x, residual = x + length * direction, residual - length * pushed
        last, error = error, fh.sum(residual * residual)
        direction = residual + error / last * direction
        after_step(step := step + 1)
    return x.numpy(), step


def kill_here(cluster):
    os.kill(cluster.pid(VICTIM), signal.SIGKILL)


def kill_on_ray(cluster):
    import ray

    addresses = {str(task): address for task, address in cluster.spec.tasks.items()}
    pid, node = cluster.pid(VICTIM), addresses[VICTIM].host
    kill = ray.remote(num_cpus=0, resources={f"node:{node}": 0.001})
    ray.get(kill(lambda: os.kill(pid, signal.SIGKILL)).remote())


def kill_on_slurm(cluster):
    listing = [
        "squeue",
        "--steps",
        "--noheader",
        "--format=%j %i",
        "-j",
        os.environ["SLURM_JOB_ID"],
    ]
    steps = dict(map(str.split, subprocess.check_output(listing, text=True).splitlines()))
    subprocess.check_call(["scancel", "--signal=KILL", steps["worker-1"]])


PLACES = {
    None: (lambda: fh.LocalCluster(2), kill_here),
    "ray": (lambda: fh.RayCluster(2), kill_on_ray),
    "slurm": (contextlib.nullcontext, kill_on_slurm),  # connect() finds it in the environment
}


def main(place=None):
    start, kill = PLACES[place]
    b = np.random.default_rng(0).normal(size=(SIZE, SIZE))
    with start() as cluster, fh.connect(cluster) as session:
        agent = session.manager.coordination_agent
        first = agent.wait_for_all_tasks(WORKERS, timeout=120)[VICTIM].incarnation
        sharded = fh.asarray(b, device=fh.Mesh(WORKERS, min_shard_bytes=0))
        calm, steps = solve(sharded)

        def harm(step):
            if step == steps // 2:
                print(f"killing {VICTIM} at step {step} of {steps}", flush=True)
                kill(cluster)

        x, _ = solve(sharded, harm)
        print(f"largest residual: {abs(laplacian(x) - b).max():.1e}")
        print(f"the same bits as without the kill: {x.tobytes() == calm.tobytes()}")

        while agent.wait_for_all_tasks(WORKERS, timeout=120)[VICTIM].incarnation == first:
            time.sleep(0.1)
        print(f"{VICTIM} has been restarted")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--on", choices=["ray", "slurm"], help="for Slurm, see solver.sbatch")
    main(parser.parse_args().on)
