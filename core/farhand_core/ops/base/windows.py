"""The geometry of a window that slides over images laid out as (batch, height, width, channels)."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from farhand_core.dtypes import Array
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.base.registry import Namespace

Pair: TypeAlias = tuple[int, int]
Padding: TypeAlias = tuple[Pair, Pair]
"""The (top, bottom) and (left, right) margins."""

Shape: TypeAlias = tuple[int, ...]
Key: TypeAlias = tuple[Any, ...]


class Window(NamedTuple):
    size: Pair
    stride: Pair
    padding: Padding
    dilation: Pair = (1, 1)

    def grid(self, shape: Shape) -> Pair:
        """Returns how many times the window fits down and across images, and checks it too."""
        if len(shape) != 4:
            raise InvalidArgumentError(
                f"images have the shape (batch, height, width, channels), not {shape}"
            )
        steps = {"size": self.size, "stride": self.stride, "dilation": self.dilation}
        for name, pair in steps.items():
            if min(map(operator.index, pair)) < 1:
                raise InvalidArgumentError(f"the window's {name} must be positive, not {pair}")
        if min(map(operator.index, itertools.chain(*self.padding))) < 0:
            raise InvalidArgumentError(f"padding can't be negative, but is {self.padding}")
        counts = []
        for length, size, stride, (before, after), dilation in zip(shape[1:3], *self, strict=True):
            room = before + length + after - (size - 1) * dilation - 1
            if room < 0:
                raise InvalidArgumentError(
                    f"a window of {self.size} with dilation {self.dilation} doesn't fit "
                    f"images of {shape[1:3]} with padding {self.padding}"
                )
            counts.append(room // stride + 1)
        return counts[0], counts[1]

    def taps(self, shape: Shape) -> Iterator[tuple[int, Key, Key]]:
        """Yields each place in the window, in row-major order, with two keys of equal shape.

        The first key picks the windows in which that place is inside the image, and the second
        picks the pixels under it. Padding is thus never made.
        """
        rows, columns = map(self._spans, range(2), shape[1:3], self.grid(shape))
        for tap, (row, column) in enumerate(itertools.product(rows, columns)):
            yield tap, (slice(None), row[0], column[0]), (slice(None), row[1], column[1])

    def _spans(self, axis: int, length: int, count: int) -> Iterator[tuple[slice, slice]]:
        stride = self.stride[axis]
        for place in range(self.size[axis]):
            offset = place * self.dilation[axis] - self.padding[axis][0]
            first = max(0, -(offset // stride))
            taken = max(0, min(count, (length - 1 - offset) // stride + 1) - first)
            start = first * stride + offset
            yield slice(first, first + taken), slice(start, start + taken * stride, stride)

    def unfold(self, xp: Namespace, images: Array) -> Array:
        """Returns every window, as (batch, row, column, place, channels), padded with zeros."""
        places = self.size[0] * self.size[1]
        shape = (len(images), *self.grid(images.shape), places, images.shape[3])
        windows: Array = xp.zeros(shape, images.dtype)
        for tap, inside, pixels in self.taps(images.shape):
            windows[(*inside, tap)] = images[pixels]
        return windows

    def fold(self, windows: Any, images: Array) -> None:
        """Adds to `images` the transpose of `unfold`."""
        for tap, inside, pixels in self.taps(images.shape):
            images[pixels] += windows[(*inside, tap)]
