"""Random sharded programs, each of which must give under faults the bits that it gave without."""

import collections
import hashlib
import itertools
import random
import time

import numpy as np

import farhand as fh
from farhand.errors import WorkerLostError
from tests.recovery.test_sharded import STEPS as SIMPLE_STEPS

SIDES = (30, 200, 640)  # the last has tiles that travel as exports, and get files of their own
LENGTH = 20

STEPS = [
    *SIMPLE_STEPS,
    lambda x, y, rng: (fh.sort(x, axis=0), y),
    lambda x, y, rng: (x, y - fh.mean(y[y > fh.mean(y)])),
    lambda x, y, rng: (x[fh.argsort(y[:, 0])], y),
    lambda x, y, rng: (x, fh.tanh(fh.real(fh.fft.fft(y, axis=0)))),
    lambda x, y, rng: (squash(x, y), y),
    lambda x, y, rng: (descend(x, y), y),
]

# What a second fault may do, if it comes before the first has been made good.
_STATED = ("every copy of its tensors is gone", "workers with it")


@fh.function
def squash(x, y):
    return fh.tanh(x - fh.mean(y, axis=0))


def descend(x, y):
    weights, optimizer = fh.Variable(x), fh.optim.Adam(0.01)
    for _ in range(2):
        optimizer.apply([weights - y], [weights])
    return weights + 0


class Sharded:
    """Runs some programs once as it is made, and then over and over, a step at a time.

    Attributes:
        tally: A shared variable to add 1 to at each step, while no fault could lose it.
    """

    def __init__(self, tasks, seeds, may_lose):
        self.counts = collections.Counter()
        self.longest = 0.0
        self.step_began = time.monotonic()
        self.tally = None
        self._tasks, self._may_lose = tasks, may_lose
        self._expected = {seed: list(self._program(seed)) for seed in seeds}
        self._seeds = itertools.cycle(seeds)
        self._running = iter(())

    def step(self):
        self.step_began = time.monotonic()
        try:
            if next(self._running, None) is None:
                self._running = self._checked(next(self._seeds))
        except WorkerLostError as error:
            is_stated = any(reason in str(error) for reason in _STATED)
            if not (is_stated and self._may_lose()):
                raise
            self.counts["losses"] += 1
        if self.tally is not None:
            self.tally.assign_add(1)
            self.counts["updates"] += 1
        self.counts["steps"] += 1
        self.longest = max(self.longest, time.monotonic() - self.step_began)
        time.sleep(0.01)  # which leaves a restarting worker some of the processor

    def _checked(self, seed):
        for step, found in enumerate(self._program(seed)):
            assert found == self._expected[seed][step], f"step {step} of program {seed} differs"
            self.counts["reads"] += bool(found)
            yield True

    def _program(self, seed):
        """Yields, for each step, a hash of what it has read."""
        choices = random.Random(seed)
        side, mesh = choices.choice(SIDES), fh.Mesh(self._tasks, min_shard_bytes=64)
        with mesh:
            rng = fh.random.default_rng(seed)
            x, y = rng.uniform(size=(side, side)), rng.uniform(size=(side, side))
        for step in range(1, LENGTH + 1):
            with mesh:
                x, y = choices.choice(STEPS)(x, y, rng)
            if step == LENGTH or choices.random() < 0.15:
                values = np.stack(fh.fetch([x, y]))
                yield hashlib.sha256(values).digest()
            else:
                yield b""
