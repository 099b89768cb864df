"""A GPT and some text for it, which the two `train_gpt` scripts share. It knows of no device."""

import argparse
import math

import numpy as np

import farhand as fh
from farhand import nn

HEADS = 4
DROPOUT = 0.1


def settings(arguments=None):
    parser = argparse.ArgumentParser(description="Trains a GPT, or goes on from a checkpoint.")
    parser.add_argument("folder", help="where the checkpoints go")
    parser.add_argument("--workers", type=int, default=4, help="for the sharded script")
    parser.add_argument("--memory", default="40MiB", help="the limit of each of those")
    parser.add_argument("--steps", type=int, default=40, help="the step to stop at")
    parser.add_argument("--layers", type=int, default=9)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--eager", action="store_true", help="run each step op by op")
    return parser.parse_args(arguments)


def new_weights(words, length, width, layers, place=fh.asarray):
    """Returns a nest of variables. `place` takes each one's first value, and may shard it."""

    def matrix(*shape):
        return fh.Variable(place(fh.random.normal(shape, scale=0.02, dtype=fh.float32)))

    def norm():
        return [fh.Variable(place(fill(width, dtype=fh.float32))) for fill in (fh.ones, fh.zeros)]

    def block():
        return {
            "norms": [norm(), norm()],
            "qkv": matrix(width, 3 * width),
            "mix": matrix(width, width),
            "up": matrix(width, 4 * width),
            "down": matrix(4 * width, width),
        }

    return {
        "words": matrix(words, width),
        "positions": matrix(length, width),
        "blocks": [block() for _ in range(layers)],
        "norm": norm(),
        "out": matrix(width, words),
    }


def attend(block, x):
    batch, length, _ = x.shape
    projected = (x @ block["qkv"]).reshape(batch, length, HEADS, 3, -1)
    queries, keys, values = projected.transpose(3, 0, 2, 1, 4)
    mask = fh.triu(fh.full((length, length), -fh.inf, dtype=x.dtype), k=1)
    scores = queries / math.sqrt(keys.shape[-1]) @ keys.mT + mask
    return (nn.softmax(scores) @ values).swapaxes(1, 2).reshape(x.shape) @ block["mix"]


def loss(weights, tokens):
    """Returns how badly each token of a batch of rows is predicted from those before it."""
    x = nn.embedding(weights["words"], tokens[:, :-1]) + weights["positions"]
    for block in weights["blocks"]:
        first, second = block["norms"]
        x = x + nn.dropout(attend(block, nn.layer_norm(x, *first)), DROPOUT)
        hidden = nn.gelu(nn.layer_norm(x, *second) @ block["up"], approximate=True)
        x = x + nn.dropout(hidden @ block["down"], DROPOUT)
    return nn.cross_entropy(nn.layer_norm(x, *weights["norm"]) @ weights["out"], tokens[:, 1:])


def batch(number, rows, length, words):
    """Returns rows of `length + 1` tokens, which count up from anywhere in steps of 1 to 3."""
    rng = np.random.default_rng(number)
    starts, steps = rng.integers(words, size=(rows, 1)), rng.integers(1, 4, size=(rows, 1))
    return (starts + steps * np.arange(length + 1)) % words
