"""A random permutation of which any run can be computed alone, so threads and workers share it."""

from __future__ import annotations

import numpy as np

from farhand_core.dtypes import Array
from farhand_core.ops.base import threads

MAX_COUNT = 1 << 40
"""The tables grow as the root of the count. For this many numbers they take 64 MiB."""

_DOUBLE_ROUNDS = 4
_RUN = 1 << 15


def fill_shuffled(generator: np.random.Generator, count: int, start: int, out: Array) -> None:
    """Fills a vector with the places from `start` on of a permutation of the numbers below `count`.

    It is a Feistel network. A number is a row and a column of a near square, and each in turn is
    shifted by a random table's entry for the other. What lands past `count` goes through again.
    """
    bits = count.bit_length() // 2
    columns, rows = 1 << bits, -(-count >> bits)
    across = generator.integers(columns, size=(_DOUBLE_ROUNDS, rows))
    down = generator.integers(rows, size=(_DOUBLE_ROUNDS, columns))

    def shuffled(numbers: Array) -> Array:
        row, column = numbers >> bits, numbers & columns - 1
        for by_row, by_column in zip(across, down, strict=True):
            column ^= by_row.take(row)
            row -= by_column.take(column)
            row += row >> 63 & rows
        numbers = row << bits | column
        if (is_outside := numbers >= count).any():
            numbers[is_outside] = shuffled(numbers[is_outside])
        return numbers

    def fill(first: int) -> None:
        run = out[first : first + _RUN]
        run[:] = shuffled(np.arange(start + first, start + first + len(run)))

    threads.share_out(fill, range(0, len(out), _RUN))
