"""Random sharded programs, whose workers are killed at random moments, and cut all the time."""

import random
import threading

import numpy as np
import pytest

import farhand as fh
from farhand._remote.recovery import cuts, planner

STEPS = [
    lambda x, y, rng: (fh.tanh(x + y.T), y),
    lambda x, y, rng: (x, y - fh.mean(x, axis=0)),
    lambda x, y, rng: (fh.tanh(x @ y), x),
    lambda x, y, rng: (x + rng.standard_normal(x.shape), y / 2),
    lambda x, y, rng: (x, fh.cumulative_sum(y, axis=0) / len(y)),
    lambda x, y, rng: (fh.roll(x, 3, axis=0), y * float(fh.max(x) > 0)),
    lambda x, y, rng: (x, fh.asarray(x.numpy()[::-1])),
    lambda x, y, rng: (relax(x), y),
    lambda x, y, rng: (x, y + fh.grad(lambda z: fh.sum(fh.sin(z) * x))(y)),
]


def relax(x):
    x[1:-1, 1:-1] = (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]) / 4
    return x


def program(devices, seed, between=lambda step: None):
    choices = random.Random(seed)
    side = choices.choice([40, 400, 640])
    with fh.Mesh(devices, min_shard_bytes=64):
        rng = fh.random.default_rng(seed)
        x, y = rng.uniform(size=(side, side)), rng.uniform(size=(side, side))
        for step in range(30):
            x, y = choices.choice(STEPS)(x, y, rng)
            between(step)
        return np.stack(fh.fetch([x, y]))


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 12), marks=pytest.mark.slow)])
def test_a_sharded_program_has_the_same_bits(pair, seeds, monkeypatch):
    monkeypatch.setattr(cuts, "LOG_BYTES", 20_000)
    monkeypatch.setattr(planner, "_HOME_SECONDS", 0.05)
    for seed in seeds:
        with pair.connect() as session:
            devices, faults = session.devices(), random.Random(-seed)
            expected = program(devices, seed)
            victim, moment = faults.choice(pair.workers), faults.randrange(25)
            harm = threading.Timer(faults.random() / 50, victim.restart)
            found = program(devices, seed, lambda step: step == moment and harm.start())  # noqa: B023
            harm.join()
            assert found.tobytes() == expected.tobytes(), seed
            assert program(devices, seed).tobytes() == expected.tobytes(), seed
