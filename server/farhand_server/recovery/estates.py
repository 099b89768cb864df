"""What a task holds beyond its sessions, as it passes from one process to another."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from farhand_core.ops.base import cells
from farhand_core.ops.base.cells import Cell
from farhand_core.ops.base.shelf import VARIABLE, Item, Share, Shelf, shelf
from farhand_core.transfer.errands import Route
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.hardware.devices import Device
from farhand_server.recovery.history import Claim
from farhand_server.recovery.snapshots import Entry, Image, Snapshots, device_of
from farhand_server.recovery.vault import Part, Vault

Tiles: TypeAlias = dict[Item, set[int]]
"""Some of the published data on this process's shelf, by the tiles' numbers."""


@dataclasses.dataclass(eq=False)
class Estate:
    """One task's shared variables and published tiles. Another task keeps it as a *ward*.

    Attributes:
        variables: A ward has a shelf of its own, since each task has its own names.
        tiles: A ward's, which are on this process's shelf so that anyone can open them.
        borrowed: Those among them that are here only for the ward's sake.
        claims: By stream.
    """

    home: str
    variables: Shelf
    tiles: Tiles = dataclasses.field(default_factory=dict)
    borrowed: Tiles = dataclasses.field(default_factory=dict)
    claims: dict[str, Claim] = dataclasses.field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        return not (self.variables.variable_count or self.tiles or self.claims)

    def take_stock(self, wards: Collection[Estate]) -> None:
        """Notes which tiles are its own. Only a ward knows that from the start."""
        self.tiles = {}
        for item in shelf.items():
            if item.version != VARIABLE and item.session is None:
                lent = [ward.borrowed[item] for ward in wards if item in ward.borrowed]
                if (own := set(item.thing.tiles).difference(*lent)) or not lent:
                    self.tiles[item] = own

    def let_go(self) -> None:
        """Frees what another process has taken over, though former guests still have the shelf."""
        for item in self.variables.items():
            self.variables.remove(item.name, functools.partial(operator.is_, item))
        with shelf.lock:
            for item, numbers in self.borrowed.items():
                for number in numbers:
                    item.thing.tiles.pop(number, None)
                if not item.thing.tiles:
                    shelf.remove(item.name, functools.partial(operator.is_, item))


def pack(estate: Estate, vault: Vault, devices: Sequence[Device]) -> list[Part]:
    """Writes an estate to files, of which the first is a `Will`. Raises `OSError` without room."""
    will, entries = pb.Will(home=estate.home), list[Entry]()
    places: dict[Cell, int] = {}

    def add(array: Any) -> int:
        entries.append(Entry((), array))
        return len(entries) - 1

    def describe(item: Item) -> pb.Will.Item:
        age = time.monotonic() - item.since
        return will.items.add(name=item.name, version=item.version, owner=item.owner, age=age)

    for item in estate.variables.items():
        if item.version == VARIABLE:
            family = {"": item.thing, **item.thing.slots}
            with contextlib.ExitStack() as held:  # an optimiser's step may still be under way
                for lock in cells.locks(*family.values()):
                    held.enter_context(lock)
                places |= {x: add(x.peek()) for x in family.values() if not x.is_deleted}
            if item.thing in places:
                describe(item).cells.update(
                    {n: places[x] for n, x in family.items() if x in places}
                )
    for item, numbers in estate.tiles.items():
        if shelf.find(item.name, item.version) is item:
            tiles, described = item.thing.tiles.copy(), describe(item)
            described.description = item.thing.description
            described.tiles.update({n: add(tiles[n]) for n in numbers & tiles.keys()})
    for stream, claim in estate.claims.items():
        keys = {key: places[cell] for key, cell in claim.cells.items() if cell in places}
        will.claims.add(stream=stream, batch=claim.batch, cells=keys)
    image = Snapshots(vault, devices).save(entries)
    will.snapshot.CopyFrom(image.snapshot)
    return [vault.write([will.SerializeToString()]), *image.parts.values()]


def unpack(
    copy: pb.Copy, vault: Vault, devices: Sequence[Device], dial: Callable[[pb.Peer], Route]
) -> tuple[pb.Will, list[Any]]:
    """Fetches what `pack` wrote, and returns the will and its arrays."""
    parts = vault.gather(copy, dial)
    will = pb.Will.FromString(parts[copy.parts[0].id].read().tobytes())
    entries = Snapshots(vault, devices).load(Image(will.snapshot, parts), will.snapshot.values)
    return will, [entry.array for entry in entries]


def settle(estate: Estate, will: pb.Will, arrays: list[Any], devices: Sequence[Device]) -> None:
    """Adds what a will names to an estate. A name that has been used again since stays as it is."""
    made: dict[int, Cell] = {}

    def make(place: int, name: str | None = None) -> Cell:
        return Cell(arrays[place], devices[device_of(arrays[place])].memory, name)

    for told in will.items:
        item = Item(told.name, told.version, None, since=time.monotonic() - told.age)
        item.owner = type(told.owner).FromString(told.owner.SerializeToString())
        if told.version != VARIABLE:
            item.thing = Share(told.description, {})
            _add_tiles(estate, item, {number: arrays[at] for number, at in told.tiles.items()})
            continue
        family = {n: make(at, None if n else told.name) for n, at in told.cells.items()}
        item.thing = family[""]
        item.thing.slots.update({name: slot for name, slot in family.items() if name})
        if estate.variables.add(item) is item:
            made |= {told.cells[name]: cell for name, cell in family.items()}
    for claim in will.claims:
        held = {key: made[place] for key, place in claim.cells.items() if place in made}
        estate.claims[claim.stream] = Claim(claim.batch, held)


def _add_tiles(estate: Estate, item: Item, tiles: dict[int, Any]) -> None:
    with shelf.lock:
        committed = [other for other in shelf.items(item.name) if other.session is None]
        if any(other.version > item.version for other in committed):
            return
        kept = shelf.add(item)
        kept.session = None
        new = tiles.keys() - kept.thing.tiles.keys()
        kept.thing.tiles.update({number: tiles[number] for number in new})
        estate.tiles[kept] = set(tiles)
        if new or kept is item:
            estate.borrowed[kept] = new
