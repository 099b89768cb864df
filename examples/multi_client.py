"""Trains the digits network in several processes, which all run this script.

Each takes its share of every batch, and they average their gradients. At the end, rank 0 trains
alone on the whole batches, which gives the same losses.

    farhand run -n 2 -m examples.multi_client    # needs scikit-learn, for its digits
"""

import numpy as np
from sklearn.datasets import load_digits

import farhand as fh
from examples.convnet import BATCH, LOCAL, SHAPES, new_layer, predict
from farhand import collectives, nn

STEPS = 200
HELD_OUT = 300


def train(rank, group, steps=STEPS):
    """Returns each step's loss, and the accuracy on digits that training never saw."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32).reshape(-1, 8, 8, 1)
    rng = np.random.default_rng(0)
    held_out, training = np.split(rng.permutation(len(images)), [HELD_OUT])

    fh.random.seed(0)  # so that every rank starts from the same weights
    layers = {name: new_layer(shape) for name, shape in SHAPES.items()}
    variables = [variable for layer in layers.values() for variable in layer]
    optimizer = fh.optim.Adam(3e-3)
    losses = []
    for _ in range(steps):
        shard = np.array_split(rng.choice(training, BATCH), len(group))[rank]
        with fh.GradientTape() as tape:
            logits = predict(layers, images[shard], LOCAL)
            loss = nn.cross_entropy(logits, labels[shard]) * (len(shard) / BATCH)
        gradients = tape.gradient(loss, variables)
        optimizer.apply([collectives.all_reduce(g, group=group) for g in gradients], variables)
        losses.append(float(collectives.all_reduce(loss, group=group)))
    guesses = fh.argmax(predict(layers, images[held_out], LOCAL), axis=1)
    return np.array(losses), np.mean(guesses.numpy() == labels[held_out])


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
