"""A mesh's named axes, and the layouts that those names spell."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from farhand._base.conversion import to_int
from farhand._sharding.layouts import Box, Layout, Shape, corner_of, cuts_at, even_edges
from farhand_core.errors import InvalidArgumentError, InvalidTypeError

Names: TypeAlias = tuple[str | tuple[str, ...] | None, ...]
"""For each axis of a tensor, the mesh axis that it is split over, several, or `None`."""


class Grid:
    """Workers fill it in C order."""

    def __init__(self, axes: Mapping[str, int] | None, count: int) -> None:
        axes = {"all": count} if axes is None else axes
        if not isinstance(axes, Mapping) or not all(isinstance(name, str) for name in axes):
            raise InvalidTypeError(f"a mesh's axes are a dict from names to sizes, not {axes!r}")
        self.sizes = {name: to_int(size, "the size of an axis") for name, size in axes.items()}
        if min(self.sizes.values(), default=0) < 1 or math.prod(self.sizes.values()) != count:
            raise InvalidArgumentError(
                f"the axes {self.sizes} don't make a mesh of {count} devices"
            )
        places = itertools.product(*map(range, self.sizes.values()))
        self._places = [dict(zip(self.sizes, place, strict=True)) for place in places]

    def checked(self, names: Sequence[Any], shape: Shape) -> Names:
        if len(names) > len(shape):
            raise InvalidArgumentError(
                f"shard: {len(names)} axes are too many for the shape {shape}"
            )
        used = [name for entry in names for name in _listed(entry)]
        for name in used:
            if not isinstance(name, str) or name not in self.sizes:
                raise InvalidArgumentError(
                    f"shard: the mesh has no axis {name!r}, only {', '.join(map(repr, self.sizes))}"
                )
            if used.count(name) > 1:
                raise InvalidArgumentError(f"shard: the mesh axis {name!r} can be used only once")
        return (*names, *[None] * (len(shape) - len(names)))

    def boxes(self, shape: Shape, names: Names) -> list[Box]:
        """Returns each worker's even share, which may be empty."""

        def span(size: int, over: Sequence[str], place: Mapping[str, int]) -> tuple[int, int]:
            part, count = 0, 1
            for name in over:
                part, count = part * self.sizes[name] + place[name], count * self.sizes[name]
            start, stop = even_edges(0, size, count)[part : part + 2]
            return start, stop

        axes = list(zip(shape, map(_listed, names), strict=True))
        return [tuple([span(size, over, place) for size, over in axes]) for place in self._places]

    def layout(self, shape: Shape, names: Names) -> Layout:
        owners: dict[Box, list[int]] = {}
        for worker, box in enumerate(self.boxes(shape, names)):
            owners.setdefault(box, []).append(worker)
        cuts = [cuts_at([box[axis][0] for box in owners], size) for axis, size in enumerate(shape)]
        return Layout.of(cuts, owners.__getitem__)

    def names(self, layout: Layout) -> Names:
        """Returns the mesh axes in which the owners differ, along each axis of a layout."""
        found: list[Any] = []
        for axis in range(len(layout.cuts)):
            seen: dict[Shape, list[Sequence[int]]] = {}
            for box, owners in layout.tiles:
                seen.setdefault(corner_of(box[:axis] + box[axis + 1 :]), []).append(owners)
            over = tuple(n for n in self.sizes if any(self._differ(n, x) for x in seen.values()))
            found.append(over if len(over) > 1 else next(iter(over), None))
        return tuple(found)

    def _differ(self, name: str, owners: Sequence[Sequence[int]]) -> bool:
        return len({frozenset(self._places[w][name] for w in each) for each in owners}) > 1


def _listed(entry: Any) -> tuple[Any, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)
