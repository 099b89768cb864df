"""Trains the digits network in several processes, which all run this script.

Each takes its share of every batch, and they average their gradients. At the end, rank 0 trains
alone on the whole batches, which gives the same losses.

    farhand run -n 2 -m examples.multi_client    # needs scikit-learn, for its digits
"""

import numpy as np

import farhand as fh
from examples.convnet import BATCH, LOCAL, new_layers, predict, split_digits
from farhand import collectives, nn

STEPS = 200


def train(rank, group):
    """Returns each step's loss, and the accuracy on digits that training never saw."""
    images, test_images, labels, test_labels = split_digits()
    rng = np.random.default_rng(0)

    fh.random.seed(0)  # so that every rank starts from the same weights
    layers = new_layers()
    optimizer = fh.optim.Adam(3e-3)
    losses = []
    for _ in range(STEPS):
        shard = np.array_split(rng.choice(len(images), BATCH), len(group))[rank]
        with fh.GradientTape() as tape:
            logits = predict(layers, images[shard], LOCAL)
            loss = nn.cross_entropy(logits, labels[shard]) * (len(shard) / BATCH)
        optimizer.apply(collectives.all_reduce(tape.gradient(loss, layers), group=group), layers)
        losses.append(float(collectives.all_reduce(loss, group=group)))
    guesses = fh.argmax(predict(layers, test_images, LOCAL), axis=1)
    return np.array(losses), np.mean(guesses.numpy() == test_labels)


def main():
    with fh.connect() as session:
        world = session.manager.enable_collective_ops()
        losses, accuracy = train(world.rank, group=range(world.size))
        if world.rank == 0:
            alone, _ = train(0, group=[0])
            print(f"loss: {losses[0]:.3f} at the first step, {losses[-1]:.3f} at step {STEPS}")
            print(f"held-out accuracy: {accuracy:.3f}")
            print(f"largest difference from one process's losses: {abs(losses - alone).max():.1e}")


if __name__ == "__main__":
    main()
