"""A checkpoint's tensors, which the workers that hold the variables write and read."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from farhand._array.manipulation import concat
from farhand._files import jobs, tensors
from farhand._files.joint import tiles_of
from farhand._files.state import Item
from farhand._runtime import composites
from farhand._runtime.device import Device, TensorHandle
from farhand._runtime.examples import check_readable
from farhand._sharding.layouts import Box, Layout, corner_of, cuts_at, overlap, volume, within
from farhand._tensor.tensor import Tensor
from farhand_core.errors import CorruptFileError, InvalidArgumentError, NotFoundError
from farhand_core.files.manifests import INLINE, Entry, Part, shard_name
from farhand_core.files.roots import joined
from farhand_core.specs import TensorSpec

_INDEX_KEY = "variables.json"


class _Read(NamedTuple):
    """A box of a stored part, for a device."""

    reader: Device
    part: Part
    box: Box


_Tiles: TypeAlias = list[tuple[Box, list[_Read]]]


class _Value:
    """One tensor as it is stored: whole, or in a grid of shards."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        boxes = list(map(_box_of, parts))
        axes = list(zip(*boxes, strict=True))
        cuts = [cuts_at([start for start, _ in spans], spans[-1][1]) for spans in axes]
        self.grid = Layout.of(cuts, lambda _: ())
        self.spec = TensorSpec(self.grid.shape, parts[0].spec.dtype)
        self.fingerprint = tuple([(part.spec, part.crc32) for part in parts])
        if boxes != [tile.box for tile in self.grid.tiles]:
            raise CorruptFileError(f"the shards from {parts[0].key!r} on don't make one tensor")

    def reads(self, box: Box, reader: Device) -> list[_Read]:
        """Returns what makes up a box, in C order."""
        met = [
            (self.parts[number], self.grid.tiles[number].box) for number in self.grid.meeting(box)
        ]
        return [_Read(reader, part, within(overlap(box, own), own)) for part, own in met]


class _Loaded:
    """What has been read. Each part goes once it is joined, or a new layout would take double."""

    def __init__(self, parts: dict[_Read, Tensor], uses: Iterable[_Read]) -> None:
        self._parts = parts
        self._uses = collections.Counter(uses)

    def whole(self, device: Device, shares: Sequence[_Tiles]) -> Tensor:
        made = (
            Tensor(leaf._from_tiles([(box, self._block(reads).handle) for box, reads in tiles]))
            for leaf, tiles in zip(composites.leaves(device), shares, strict=True)
        )
        value: Tensor = composites.join(device, made)
        return value.to_device(device)

    def close(self) -> None:
        """An error's traceback would keep the rest."""
        self._parts.clear()

    def _block(self, reads: Sequence[_Read], axis: int = 0) -> Tensor:
        if len(reads) == 1:
            self._uses.subtract(reads)
            return self._parts[reads[0]] if self._uses[reads[0]] else self._parts.pop(reads[0])
        rows = itertools.groupby(reads, lambda each: each.part.offset[axis])
        first, *others = [self._block(list(row), axis + 1) for _, row in rows]
        return concat([first, *others], axis=axis) if others else first


def write(
    folder: str, step: int, attempt: int, values: Mapping[str, Tensor], home: Device
) -> dict[str, list[Part]]:
    """Returns where each value has been put. `home` writes those that are on no worker."""
    held: dict[Device, dict[str, TensorHandle]] = collections.defaultdict(dict)
    offsets: dict[str, dict[str, tuple[int, ...]]] = {name: {} for name in values}
    for name, whole in values.items():
        check_readable(whole.handle)
        shares = list(map(_shards, composites.split(whole)))
        for number, (offset, value) in enumerate(itertools.chain(*shares)):
            key = f"{name}#{number}" if len(shares) > 1 or offset else name
            offsets[name][key] = offset
            writer = value.device if value.device._is_remote else home
            held[writer][key] = value.to_device(writer).handle

    saves: dict[str, jobs.Job] = {}
    for writer, handles in held.items():
        for portion in jobs.portions(handles, str):
            file = shard_name(step, attempt, len(saves))
            own = {key: handles[key] for key in portion}
            saves[file] = jobs.save(joined(folder, file), own, writer, checksums=True)
    results = jobs.run(f"Saving step {step} in {folder!r}", list(saves.values()))

    parts = {}
    for (file, job), (checksums,) in zip(saves.items(), results, strict=True):
        for key, crc32 in zip(job.attrs["keys"], checksums.numpy(), strict=True):
            parts[key] = Part(file, key, held[job.device][key].spec, int(crc32))
    return {
        name: [parts[key]._replace(offset=offset) for key, offset in own.items()]
        for name, own in offsets.items()
    }


def indexed(folder: str, attempt: int, entries: Sequence[Entry], home: Device) -> list[Entry]:
    """Moves older checkpoints' lists of variables to files, so that no later save handles them."""
    kept, saves = list(entries), []
    for place, entry in enumerate(entries[:-INLINE]):
        if not entry.index:
            file = shard_name(entry.step, attempt, 0)
            index = home._upload(np.frombuffer(entry.as_index(), np.uint8))
            saves.append(jobs.save(joined(folder, file), {_INDEX_KEY: index}, home, checksums=True))
            kept[place] = entry.with_index(file)
    jobs.run(f"Saving in {folder!r}", saves)
    return kept


def opened(folder: str, entry: Entry, home: Device) -> Entry:
    """Undoes `indexed` for one checkpoint."""
    if not entry.index:
        return entry
    index = tensors.load(joined(folder, entry.index), device=home, keys=[_INDEX_KEY])
    return entry.with_variables(index[_INDEX_KEY].numpy().tobytes())


def read(folder: str, entry: Entry, items: Sequence[Item], home: Device) -> list[Tensor]:
    """Returns each item's value, in its layout, once all have matched their checksums."""
    sources: dict[Hashable, list[_Tiles]] = {}
    # By reader and file. Each inner dict is an ordered set.
    wanted: dict[tuple[Device, str], dict[_Read, None]] = collections.defaultdict(dict)
    for item, values in _matched(entry, items, f"step {entry.step} in {folder!r}"):
        sources[item.identity] = []
        for share, value in zip(composites.split(item.read()), values, strict=True):
            tiles = [
                (box, value.reads(box, x.device if x.device._is_remote else home))
                for box, x in share.handle._tiles()
            ]
            sources[item.identity].append(tiles)
            for each in itertools.chain(*(reads for _, reads in tiles)):
                wanted[each.reader, each.part.file][each] = None

    loads: list[jobs.Job] = []
    order: list[_Read] = []
    for (reader, file), reads in wanted.items():
        for portion in jobs.loads(reads, lambda x: x.part.key, _size, reader):
            loads.append(jobs.load(joined(folder, file), map(_wanted, portion), reader))
            order += portion
    label = f"Restoring step {entry.step} from {folder!r}"
    uses = (
        each for x in items for tiles in sources[x.identity] for _, reads in tiles for each in reads
    )
    loaded = _Loaded(dict(zip(order, itertools.chain(*jobs.run(label, loads)), strict=True)), uses)
    with contextlib.closing(loaded):
        return [loaded.whole(item.variable.device, sources[item.identity]) for item in items]


def _shards(x: Tensor) -> list[tuple[tuple[int, ...], Tensor]]:
    """Returns one copy of each tile, after its offset if there are several."""
    tiles = tiles_of(x.handle)
    return [(corner_of(box) if len(tiles) > 1 else (), Tensor(tiles[box])) for box in tiles]


def _box_of(part: Part) -> Box:
    corner = part.offset or [0] * part.spec.ndim
    return tuple([(at, at + size) for at, size in zip(corner, part.spec.shape, strict=True)])


def _size(read: _Read) -> int:
    return volume(read.box) * read.part.spec.dtype.itemsize


def _wanted(read: _Read) -> tuple[str, TensorSpec, list[range], int | None]:
    """Whoever reads the start of a part has to check it, if its file has no finer checksums."""
    _, part, box = read
    crc32 = None if any(corner_of(box)) else part.crc32
    return part.key, part.spec, list(itertools.starmap(range, box)), crc32


def _matched(entry: Entry, items: Sequence[Item], where: str) -> list[tuple[Item, list[_Value]]]:
    """Pairs each variable, under one of its names, with what was stored for it."""
    found: dict[Hashable, tuple[Item, list[_Value]]] = {}
    for item in items:
        values = _values(entry, item, where)
        first, others = found.setdefault(item.identity, (item, values))
        if [x.fingerprint for x in values] != [x.fingerprint for x in others]:
            raise InvalidArgumentError(
                f"{where} has different values for {first.name!r} and {item.name!r}, which are "
                "one variable here. Restore one of the two names, or give each its own variable"
            )
    return list(found.values())


def _values(entry: Entry, item: Item, where: str) -> list[_Value]:
    """Returns the stored value for each of a variable's components, if they fit it."""
    name = item.name
    parts = entry.variables.get(item.stored_name(entry))
    if not parts:
        raise NotFoundError(f"{where} has no variable {name!r}")
    starts = [place for place, part in enumerate(parts) if not (place and any(part.offset))]
    values = [_Value(parts[a:b]) for a, b in itertools.pairwise([*starts, len(parts)])]
    specs = [x._spec for x in composites.split(item.read())]
    if len(values) != len(specs):
        if len({value.fingerprint for value in values}) > 1:
            raise InvalidArgumentError(
                f"{where} has {len(values)} different values of {name!r}, so it needs a "
                f"parallel device with {len(values)} components, not {len(specs)}"
            )
        values = values[:1] * len(specs)
    for value, spec in zip(values, specs, strict=True):
        if value.spec is not spec:
            raise InvalidArgumentError(
                f"{where} has {name!r} as {value.spec}, but the variable is {spec}"
            )
    return values
