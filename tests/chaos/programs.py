"""Random programs, run on workers and in NumPy side by side."""

import collections
import contextlib
import random
import time

import numpy as np

import farhand as fh
from farhand.errors import WorkerLostError

SIZES = (5, 3000, 300_000)  # the last travels in chunks
VARIABLES = 6


class Program:
    """Integers wrap around exactly, so any op that is lost, repeated or reordered shows.

    Attributes:
        counts: How many steps ran, how many reads matched, and how many steps met a loss.
        longest: The seconds that the slowest step took.
    """

    def __init__(self, session, tasks, seed):
        self.counts = collections.Counter()
        self.longest = 0.0
        self.step_began = time.monotonic()
        self._session, self._tasks = session, tasks
        self._rng, self._values = random.Random(seed), np.random.default_rng(seed)
        self._pools = {size: [] for size in SIZES}  # pairs of a tensor and what it must equal

    def step(self):
        steps = [self._upload, self._combine, self._update, self._copy, self._read, self._sync]
        (step,) = self._rng.choices(steps, [2, 6, 6, 3, 4, 0.3])
        size = self._rng.choice(SIZES)
        self.step_began = time.monotonic()
        try:
            (step if self._pools[size] else self._upload)(size)
        except WorkerLostError as error:
            assert error.task in self._tasks and error.task in str(error), repr(error)
            self.counts["losses"] += 1
        self.counts["steps"] += 1
        self.longest = max(self.longest, time.monotonic() - self.step_began)

    def _upload(self, size):
        array = self._values.integers(-1000, 1000, size)
        self._keep(fh.asarray(array, device=self._task()), array)

    def _combine(self, size):
        (x, a), (y, b) = self._rng.choices(self._pools[size], k=2)
        name = self._rng.choice(["add", "subtract", "bitwise_xor", "maximum"])
        with fh.device(self._rng.choice([self._task(), None])):
            self._keep(getattr(fh, name)(x, y) * 3, getattr(np, name)(a, b) * 3)

    def _update(self, size):
        with self._taken(size) as (x, a):
            for _ in range(self._rng.randrange(1 + 100_000 // (size + 500))):
                number, index = self._rng.randrange(100), self._rng.randrange(size)
                for each in (x, a):
                    each *= 3
                    each[index] = number

    def _copy(self, size):
        x, a = self._rng.choice(self._pools[size])
        self._keep(fh.asarray(x, device=self._task(), copy=True), a.copy())

    def _read(self, size):
        with self._taken(size) as (x, a):
            np.testing.assert_array_equal(x.numpy(), a)
        self.counts["reads"] += 1

    def _sync(self, size):
        self._session.sync()

    @contextlib.contextmanager
    def _taken(self, size):
        """Yields a pair, which stays in the program unless it meets an error."""
        pool = self._pools[size]
        pair = pool.pop(self._rng.randrange(len(pool)))
        yield pair
        pool.append(pair)

    def _keep(self, tensor, array):
        pool = self._pools[array.size]
        if len(pool) == VARIABLES:
            del pool[self._rng.randrange(VARIABLES)]
        pool.append((tensor, array))

    def _task(self):
        return self._rng.choice(self._tasks)
