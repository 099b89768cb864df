"""Which tensors a session holds, with the memory that several of them share counted once."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import operator
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from farhand_core.ops.base.cells import Cell
from farhand_core.ops.base.shelf import VARIABLE, Item
from farhand_core.transfer.wire import KIN

_facts = operator.attrgetter("nbytes", "shape", "dtype", "__class__")


class Tile(NamedTuple):
    """A buffer, as the value that stands for it shows it."""

    nbytes: int
    id: int
    shape: tuple[int, ...]
    dtype: Any
    is_variable: bool = False
    is_view: bool = False  # of a buffer whose whole tensor has gone


@dataclasses.dataclass(slots=True)
class Held:
    """One tensor, or this worker's tiles of a sharded one."""

    largest: Tile
    nbytes: int = 0
    tiles: int = 0
    whole_shape: tuple[int, ...] = ()


def buffers(values: Mapping[int, Any]) -> dict[int, Tile]:
    """Describes the memory under a session's tensors and its own variables, by its identity.

    The pass is one call into C, during which the executor can't run. A copy of `values` would do
    harm: while anything else refers to an array, a write to it must copy it first.
    """

    def bases() -> Any:
        return map(getattr, values.values(), itertools.repeat("base"), itertools.repeat(None))

    while True:
        # Only the garbage collector, by running Python code, can let the executor in.
        with contextlib.suppress(RuntimeError):
            sizes = map(getattr, bases(), itertools.repeat("nbytes"), itertools.repeat(0))
            own, under = map(id, values.values()), map(id, bases())
            kinds, described = map(type, bases()), map(_facts, values.values())
            facts = list(zip(values, described, own, kinds, under, sizes, strict=False))
            break
    found: dict[int, Tile] = {}
    for number, (nbytes, shape, dtype, kind), key, base_kind, base, base_nbytes in facts:
        if kind is Cell:
            cell = values.get(number)
            if isinstance(cell, Cell) and cell.shared_name is None:
                found |= of_variable(cell, number)
        elif base_kind is kind:
            if base not in found or (found[base].is_view and nbytes == base_nbytes):
                found[base] = Tile(base_nbytes, number, shape, dtype, False, nbytes != base_nbytes)
        elif nbytes and not (key in found and found[key].is_variable):
            found[key] = Tile(nbytes, number, shape, dtype)
    return found


def of_variable(cell: Cell, number: int = 0) -> dict[int, Tile]:
    if cell.is_deleted:
        return {}
    nbytes = math.prod(cell.shape) * cell.dtype.itemsize
    return {id(cell.peek()): Tile(nbytes, number, cell.shape, cell.dtype, is_variable=True)}


def of_item(item: Item) -> dict[int, Tile]:
    return of_variable(item.thing) if item.version == VARIABLE else buffers(item.thing.tiles)


def tensors(tiles: Collection[Tile], shapes: Mapping[int, tuple[int, ...]]) -> dict[int, Held]:
    """Puts the tiles of each sharded tensor together, under the id that all its workers know."""
    found: dict[int, Held] = {}
    for tile in tiles:
        id = tile.id % KIN
        held = found.get(id) or found.setdefault(id, Held(tile, whole_shape=shapes.get(id, ())))
        held.nbytes += tile.nbytes
        held.tiles += 1
        if tile.nbytes > held.largest.nbytes:
            held.largest = tile
    return found
