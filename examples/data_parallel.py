"""Trains the digits network on a parallel device: each worker takes half of every batch.

The workers hold a copy of the variables each, and average their gradients among themselves. One
worker on the whole batch gives the same losses.

    python -m examples.data_parallel    # needs scikit-learn, for its digits
"""

import numpy as np

import farhand as fh
from examples.convnet import BATCH, Places, new_layers, predict, split_digits
from farhand import collectives, nn

STEPS = 200


def train(devices, steps=STEPS):
    """Returns each step's loss, and the accuracy on digits that training never saw."""
    images, test_images, labels, test_labels = split_digits()
    rng = np.random.default_rng(0)

    parallel = fh.ParallelDevice(devices)
    everywhere = Places(parallel, parallel, parallel)
    optimizer = fh.optim.Adam(3e-3)
    fh.random.seed(0)
    losses = []
    with parallel:
        layers = new_layers()
        for _ in range(steps):
            shards = np.split(rng.choice(len(images), BATCH), len(devices))
            x = parallel.pack([images[shard] for shard in shards])
            y = parallel.pack([labels[shard] for shard in shards])
            with fh.GradientTape() as tape:
                loss = nn.cross_entropy(predict(layers, x, everywhere), y)
            optimizer.apply(collectives.all_reduce(tape.gradient(loss, layers), "mean"), layers)
            losses.append(parallel.unpack(collectives.all_reduce(loss, "mean"))[0])
        guesses = fh.argmax(predict(layers, test_images, everywhere), axis=1)
    accuracy = np.mean(parallel.unpack(guesses)[0].numpy() == test_labels)
    return np.array(fh.fetch(losses)), accuracy


def main():
    with fh.LocalCluster(2) as cluster, fh.connect(cluster) as session:
        losses, accuracy = train(session.devices())
        alone, _ = train(session.devices()[:1])
    print(f"loss: {losses[0]:.3f} at the first step, {losses[-1]:.3f} at step {len(losses)}")
    print(f"held-out accuracy: {accuracy:.3f}")
    print(f"largest difference from one worker's losses: {abs(losses - alone).max():.1e}")


if __name__ == "__main__":
    main()
