"""Softmax regression on handwritten digits, with half of the rows on each of two workers.

It starts a cluster on this machine, unless FARHAND_COORDINATOR names one or `--on` says where.
"""

import argparse
import contextlib
import os

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import farhand as fh

WORKERS = ["/job:worker/task:0", "/job:worker/task:1"]
STEPS = 500
LEARNING_RATE = 1.0


def gradient(weights, images, targets):
    """Returns the gradient of the summed cross-entropy, computed where the images are."""
    logits = images @ weights.to_device(images.device)
    return images.T @ (fh.nn.softmax(logits) - targets)


def train(images, labels):
    targets = np.eye(10)[labels]
    shards = [
        (fh.asarray(images[half::2], device=worker), fh.asarray(targets[half::2], device=worker))
        for half, worker in enumerate(WORKERS)
    ]
    weights = fh.zeros((images.shape[1], 10), device=WORKERS[0])

    for step in track(range(STEPS), description="Training"):
        # These return at once. Weights and gradients go straight from worker to worker.
        first, second = (gradient(weights, *shard) for shard in shards)
        weights -= LEARNING_RATE / len(images) * (first + second.to_device(weights.device))

        if step % 100 == 0:
            right = [fh.sum(predict(weights, x) == fh.argmax(y, axis=1)) for x, y in shards]
            print(f"step {step:3}: training accuracy {sum(fh.fetch(right)) / len(images):.3f}")
    return weights


def predict(weights, images):
    return fh.argmax(images @ weights, axis=1)


def choose_cluster():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--on", choices=["ray", "slurm"], help="for Slurm, see digits.sbatch")
    place = parser.parse_args().on
    if place == "ray":
        return fh.RayCluster(len(WORKERS))
    if place == "slurm" or os.environ.get("FARHAND_COORDINATOR"):
        return contextlib.nullcontext()  # connect() finds it in the environment
    return fh.LocalCluster(len(WORKERS))


def main():
    pixels, labels = load_digits(return_X_y=True)
    images = np.column_stack([pixels / 16, np.ones(len(pixels))])  # the last column is the bias
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, labels, stratify=labels, random_state=0
    )

    with choose_cluster() as cluster, fh.connect(cluster) as session:
        session.manager.coordination_agent.wait_for_all_tasks(WORKERS, timeout=120)
        weights = train(train_images, train_labels)
        guesses = predict(weights, fh.asarray(test_images)).numpy()

    print(f"held-out accuracy: {np.mean(guesses == test_labels):.3f}")


if __name__ == "__main__":
    main()
