"""Trains a small convolutional network on digits, split over two workers and a parameter server.

The convolutions run on one worker, the dense layers on another, and the variables and Adam's
state live on the ps task. The same code then trains in this process, and gives the same losses.

    python examples/convnet.py    # needs scikit-learn, for its digits
"""

import math
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import farhand as fh
from farhand import nn

EPOCHS = 10
BATCH = 64
SHAPES = {"conv1": (3, 3, 1, 16), "conv2": (3, 3, 16, 32), "hidden": (128, 64), "out": (64, 10)}


class Places(NamedTuple):
    variables: str
    convolutions: str
    dense: str


SPLIT = Places("/job:ps/task:0", "/job:worker/task:0", "/job:worker/task:1")
LOCAL = Places(*["/job:localhost"] * 3)


def split_digits():
    """Returns the images to train on and to hold out, and then the labels of each."""
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32).reshape(-1, 8, 8, 1)
    return train_test_split(images, labels, test_size=0.2, stratify=labels, random_state=0)


def new_layers():
    return {name: new_layer(shape) for name, shape in SHAPES.items()}


def new_layer(shape):
    scale = math.sqrt(2 / math.prod(shape[:-1]))
    weights = fh.random.normal(shape, scale=scale, dtype=fh.float32)
    return fh.Variable(weights), fh.Variable(fh.zeros(shape[-1], dtype=fh.float32))


def dense(x, weights, bias):
    return x @ weights + bias


def predict(layers, images, places, training=False):
    with fh.device(places.convolutions):
        x = nn.max_pool2d(nn.relu(nn.conv2d(images, *layers["conv1"], padding="same")))
        x = nn.max_pool2d(nn.relu(nn.conv2d(x, *layers["conv2"], padding="same")))
    with fh.device(places.dense):
        x = nn.relu(dense(x.reshape(len(images), -1), *layers["hidden"]))
        return dense(nn.dropout(x, 0.1, training=training), *layers["out"])


def train(places):
    """Returns each step's loss, and the accuracy on digits that training never saw."""
    images, test_images, labels, test_labels = split_digits()
    fh.random.seed(0)
    with fh.device(places.variables):
        layers = new_layers()
    optimizer = fh.optim.Adam()
    images = fh.asarray(images, device=places.convolutions)
    labels = fh.asarray(labels, device=places.dense)

    losses = []
    for epoch in range(EPOCHS):
        optimizer.learning_rate = 0.01 * (1 - epoch / EPOCHS)
        order = fh.random.permutation(len(images), device=places.convolutions)
        for start in range(0, len(images), BATCH):
            batch = order[start : start + BATCH]
            with fh.GradientTape() as tape:
                logits = predict(layers, images[batch], places, training=True)
                loss = nn.cross_entropy(logits, labels[batch.to_device(places.dense)])
            optimizer.apply(tape.gradient(loss, layers), layers)
            losses.append(loss)  # still on the worker: nothing in this loop reads a value

    guesses = fh.argmax(predict(layers, test_images, places), axis=1)
    return np.array(fh.fetch(losses)), np.mean(guesses.numpy() == test_labels)


def main():
    with fh.LocalCluster({"worker": 2, "ps": 1}) as cluster, fh.connect(cluster):
        losses, accuracy = train(SPLIT)
    print(f"loss: {losses[0]:.3f} at the first step, {losses[-1]:.3f} at step {len(losses)}")
    print(f"held-out accuracy: {accuracy:.3f}")
    local_losses, _ = train(LOCAL)
    print(f"largest difference from the local run's losses: {abs(losses - local_losses).max():.1e}")


if __name__ == "__main__":
    main()
