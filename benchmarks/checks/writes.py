"""Small writes to a tensor on a worker, which must not slow down as the tensor grows."""

from __future__ import annotations

import random
from collections.abc import Callable

import farhand as fh
from benchmarks.peers.farhand import Farhand
from benchmarks.timing import Effort, median_seconds

WRITES = 10_000
ROW = 256  # float32 values, so a row is 1 KiB

Write = Callable[[fh.Tensor, int, int, fh.Tensor], None]


def assign(x: fh.Tensor, i: int, j: int, v: fh.Tensor) -> None:
    x[i] = v


def add(x: fh.Tensor, i: int, j: int, v: fh.Tensor) -> None:
    x[i] += v


def move(x: fh.Tensor, i: int, j: int, v: fh.Tensor) -> None:
    x[i] = x[j]


def milliseconds(write: Write, nbytes: int, effort: Effort) -> float:
    """Times writes to random rows, up to reading the last of them back through a live view."""
    rows = effort.sized(nbytes) // (4 * ROW)
    x = fh.ones((rows, ROW), dtype=fh.float32)
    v = fh.full(ROW, 2, dtype=fh.float32)
    view = x[:, 0]
    rng = random.Random(0)
    pairs = [(rng.randrange(rows), rng.randrange(rows)) for _ in range(effort.sized(WRITES))]

    def work() -> None:
        for i, j in pairs:
            write(x, i, j, v)
        assert view[i] >= 1

    return 1e3 * median_seconds(work, effort.budget)


def measure(effort: Effort) -> dict[str, float]:
    writes = {"x[i] = v": assign, "x[i] += v": add, "x[i] = x[j]": move}
    with Farhand(workers=1):
        return {
            f"{name}, {size}": milliseconds(write, nbytes, effort)
            for name, write in writes.items()
            for size, nbytes in (("1 GiB", 1 << 30), ("1 MiB", 1 << 20))
        }
