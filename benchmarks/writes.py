"""Small writes to a tensor on a worker, which must not slow down as the tensor grows."""

from __future__ import annotations

import random
from collections.abc import Callable

import farhand as fh
from benchmarks.harness import W0, Report, median_seconds

WRITES = 10_000
ROW = 256  # float32 values, so a row is 1 KiB

Write = Callable[[fh.Tensor, int, int, fh.Tensor], None]


def assign(x: fh.Tensor, i: int, j: int, v: fh.Tensor) -> None:
    x[i] = v


def add(x: fh.Tensor, i: int, j: int, v: fh.Tensor) -> None:
    x[i] += v


def move(x: fh.Tensor, i: int, j: int, v: fh.Tensor) -> None:
    x[i] = x[j]


def milliseconds(write: Write, nbytes: int) -> float:
    """Times writes to random rows, up to reading the last of them back through a live view."""
    rows = nbytes // (4 * ROW)
    x = fh.ones((rows, ROW), dtype=fh.float32)
    v = fh.full(ROW, 2, dtype=fh.float32)
    view = x[:, 0]
    rng = random.Random(0)
    pairs = [(rng.randrange(rows), rng.randrange(rows)) for _ in range(WRITES)]

    def work() -> None:
        for i, j in pairs:
            write(x, i, j, v)
        assert view[i] >= 1

    return 1e3 * median_seconds(work)


def main() -> None:
    report = Report(f"{WRITES:,} writes of one row to a 1 GiB tensor (ms)")
    with fh.LocalCluster(1) as cluster, fh.connect(cluster), fh.device(W0):
        for name, write in ("x[i] = v", assign), ("x[i] += v", add), ("x[i] = x[j]", move):
            large, small = milliseconds(write, 1 << 30), milliseconds(write, 1 << 20)
            # The backslash keeps the table from taking an index for markup.
            report.add(name.replace("[", r"\["), large, small, "1 MiB", at_most=2)
    report.show()


if __name__ == "__main__":
    main()
