"""Teaches a small transformer to sort digits, with half of every batch on each of two workers.

It sees some digits and then the same in order, and learns to predict each of the latter. The
training step is traced: the forward pass, the gradients, their average and Adam are one call.

    python examples/transformer.py
"""

import math

import numpy as np

import farhand as fh
from farhand import collectives, nn

DIGITS = 10
LENGTH = 6
HEADS = 4
BATCH = 64
STEPS = 300
LEARNING_RATE = 5e-3


def new_weights(width=32, layers=2):
    def matrix(rows, columns):
        return fh.Variable(fh.random.normal((rows, columns), scale=width**-0.5, dtype=fh.float32))

    def block():
        return {
            "qkv": matrix(width, 3 * width),
            "mix": matrix(width, width),
            "up": matrix(width, 4 * width),
            "down": matrix(4 * width, width),
        }

    return {
        "digits": matrix(DIGITS, width),
        "positions": matrix(2 * LENGTH, width),
        "blocks": [block() for _ in range(layers)],
        "out": matrix(width, DIGITS),
    }


def attend(block, x):
    batch, length, _ = x.shape
    projected = (x @ block["qkv"]).reshape(batch, length, 3, HEADS, -1)
    queries, keys, values = projected.transpose(2, 0, 3, 1, 4)
    scores = queries @ keys.mT / math.sqrt(keys.shape[-1])
    is_visible = fh.arange(length) <= fh.arange(length)[:, None]
    mixed = nn.softmax(fh.where(is_visible, scores, -fh.inf)) @ values
    return mixed.swapaxes(1, 2).reshape(x.shape) @ block["mix"]


def predict(weights, tokens):
    """Returns, for each token, the logits of the next one."""
    x = nn.embedding(weights["digits"], tokens) + weights["positions"][: tokens.shape[1]]
    for block in weights["blocks"]:
        x = x + attend(block, nn.layer_norm(x))
        x = x + nn.gelu(nn.layer_norm(x) @ block["up"], approximate=True) @ block["down"]
    return nn.layer_norm(x) @ weights["out"]


def sorting_loss(weights, tokens):
    logits = predict(weights, tokens[:, :-1])
    return nn.cross_entropy(logits[:, -LENGTH:], tokens[:, -LENGTH:])


def train(parallel, weights, batches):
    """Takes a step on each batch, and returns the losses. The weights are on `parallel`."""
    optimizer = fh.optim.Adam(LEARNING_RATE)

    @fh.function  # without this line, the same step runs op by op
    def step(tokens):
        loss, gradients = fh.value_and_grad(sorting_loss)(weights, tokens)
        optimizer.apply(collectives.all_reduce(gradients, "mean"), weights)
        return collectives.all_reduce(loss, "mean")

    losses = []
    for batch in batches:
        shards = parallel.pack(np.split(batch, len(parallel.components)))
        losses.append(parallel.unpack(step(shards))[0])  # every worker has the same mean
    return np.array(fh.fetch(losses))


def sort(weights, digits):
    """Has the model sort each row, a digit at a time."""
    tokens = fh.asarray(digits)
    for _ in range(LENGTH):
        guesses = fh.argmax(predict(weights, tokens)[:, -1:], axis=-1)
        tokens = fh.concat([tokens, guesses], axis=1)
    return tokens[:, LENGTH:]


def main():
    rng = np.random.default_rng(0)
    digits = rng.integers(DIGITS, size=(STEPS, BATCH, LENGTH))
    batches = np.concatenate([digits, np.sort(digits)], axis=-1)
    questions = rng.integers(DIGITS, size=(500, LENGTH))
    fh.random.seed(0)

    with fh.LocalCluster(2) as cluster, fh.connect(cluster) as session:
        parallel = fh.ParallelDevice(session.devices())
        with parallel:
            weights = new_weights()  # the same random numbers on each worker
        losses = train(parallel, weights, batches)
        answers = parallel.unpack(sort(weights, questions))[0].numpy()

    print(f"loss: {losses[0]:.3f} at the first step, {losses[-1]:.3f} at step {STEPS}")
    print(questions[0], "->", answers[0])
    print(f"new rows sorted correctly: {np.mean((answers == np.sort(questions)).all(axis=1)):.3f}")


if __name__ == "__main__":
    main()
