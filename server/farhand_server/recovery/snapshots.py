"""A session's values as files, and back.

What comes back has the same strides and shares memory in the same way, since the order in which
a kernel adds may depend on that.
"""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from farhand_core import dtypes
from farhand_core.dtypes import Array
from farhand_core.memory.blocks import owns_memory
from farhand_core.ops.base.shelf import VARIABLE, shelf
from farhand_core.transfer import wire
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.hardware.devices import Device
from farhand_server.recovery.vault import Part, Vault

_OWN_PART_BYTES = 1 << 20  # a smaller buffer is written again at each cut, with all the others
_VALUE_BYTES = 10_000  # take as long to write as it takes to describe a value


class Entry(NamedTuple):
    """A value, and the ids that it has. The fields are those of `Snapshot.Value`."""

    ids: Sequence[int]
    array: Any = None
    failure: pb.Failure | None = None
    is_variable: bool = False
    shared: int = 0
    is_export: bool = False


class Image(NamedTuple):
    """A snapshot, and the files that it names."""

    snapshot: pb.Snapshot
    parts: Mapping[int, Part]


_published: weakref.WeakKeyDictionary[Part, tuple[str, int, weakref.ref[Any]]]
_published = weakref.WeakKeyDictionary()
"""For a file that has the bytes of published data: its name, its version and the buffer."""


class Snapshots:
    """One session's. A value never changes under its id, so each large one is written once."""

    def __init__(self, vault: Vault, devices: Sequence[Device]) -> None:
        self._vault = vault
        self._devices = devices
        # By the id of a tensor, for as long as the file is part of a copy.
        self._written: MutableMapping[int, Part] = weakref.WeakValueDictionary()

    def cost(self, entries: Sequence[Entry]) -> int:
        """Returns about how many bytes `save` would write."""
        owners, clean = _owners(entries), self._unchanged(entries)
        nbytes: int = sum(owner.nbytes for key, owner in owners.items() if key not in clean)
        return nbytes + _VALUE_BYTES * len(entries)

    def save(self, entries: Sequence[Entry], *, is_cut: bool = False) -> Image:
        """Raises `OSError` if the disk has no room. Later saves build on one that `is_cut`."""
        snapshot, owners, files = pb.Snapshot(), _owners(entries), self._unchanged(entries)
        self._vault.check_room(sum(x.nbytes for key, x in owners.items() if key not in files))
        small: list[Array] = []
        start = 0
        for key, owner in owners.items():
            device = device_of(owner)
            owner = owner.get() if device else owner
            data = _bytes_under(owner)
            whole = data if not device and _is_raw(owner) else owner
            buffer = snapshot.buffers.add(
                tensor=wire.encode_spec(whole), strides=whole.strides, device=device
            )
            if data.nbytes < _OWN_PART_BYTES:
                buffer.start = start
                small.append(data)
                start += data.nbytes
            else:
                files[key] = files.get(key) or self._write(owner, data)
                buffer.part = files[key].id
        _note_published(files)
        parts = {part.id: part for part in files.values()}
        if small:
            rest = self._vault.write(small)
            parts[rest.id] = rest
            for buffer in snapshot.buffers:
                buffer.part = buffer.part or rest.id
        places = {key: place for place, key in enumerate(owners)}
        for entry in entries:
            fields: dict[str, Any] = entry._asdict()
            if entry.array is not None:
                fields["array"] = _describe(entry.array, places[id(_owner(entry.array))])
            snapshot.values.add(**fields)
        image = Image(snapshot, parts)
        if is_cut:
            self._written = weakref.WeakValueDictionary(_files_of(image, snapshot.values))
        return image

    def load(self, image: Image, values: Iterable[pb.Snapshot.Value]) -> Iterator[Entry]:
        """Reads some of an image's values back. Raises if they don't fit in memory."""
        owners: dict[int, Any] = {}
        files: dict[int, Array] = {}
        for value in values:
            array = None
            if value.HasField("array"):
                buffer = image.snapshot.buffers[place := value.array.buffer]
                if (original := _still_published(image.parts[buffer.part])) is not None:
                    owners[place] = original
                if place not in owners:
                    data = files.get(buffer.part)
                    data = image.parts[buffer.part].read() if data is None else data
                    if buffer.start:
                        files[buffer.part] = data
                    owners[place] = self._read(buffer, data[buffer.start :])
                array = _viewed(owners[place], value.array)
            for id in value.ids:
                self._written.pop(id, None)
            self._written.update(_files_of(image, [value]))
            failure = pb.Failure.FromString(value.failure.SerializeToString())
            yield Entry(
                value.ids[:],
                array,
                failure if value.HasField("failure") else None,
                value.is_variable,
                value.shared,
                value.is_export,
            )

    def has(self, image: Image, value: pb.Snapshot.Value) -> bool:
        """Tells whether the session's tensor is known to have the same bytes as an image's."""
        files = list(_files_of(image, [value]))
        return bool(files) and all(self._written.get(id) is part for id, part in files)

    def _unchanged(self, entries: Sequence[Entry]) -> dict[int, Part]:
        """Returns the files that buffers have already, by the `id` of their owners."""
        files, overwritten = {}, set()
        for entry in entries:
            if entry.array is not None:
                owner = _owner(entry.array)
                for number in entry.ids:
                    if part := self._written.get(number):
                        files[id(owner)] = part
                    elif entry.array.nbytes == owner.nbytes:
                        # It may be an update's result, whose operand has yet to be released.
                        overwritten.add(id(owner))
        return {key: part for key, part in files.items() if key not in overwritten}

    def _write(self, owner: Array, data: Array) -> Part:
        """What is spilled is checked, and passes through memory a little at a time."""
        memory = self._devices[0].memory
        memory.check(owner, 0, data.nbytes)
        return self._vault.write_stream(memory.streamed(owner, [data.data]), data.nbytes)

    def _read(self, buffer: pb.Snapshot.Buffer, data: Array) -> Any:
        """Returns the counted array that is to own a buffer."""
        spec, strides = wire.decode_spec(buffer.tensor), tuple(buffer.strides)
        cpu = self._devices[0]
        with cpu.memory.reserved(spec.nbytes):
            array = np.ndarray(spec.shape, spec.dtype, strides=strides if spec.nbytes else None)
            _bytes_under(array)[:] = data[: spec.nbytes]
        if not buffer.device:
            return cpu.memory.track(array)
        (device := self._devices[buffer.device]).activate()
        return device.copy_in(array)


def device_of(array: Any) -> int:
    """Returns the number of the device that has an array."""
    if isinstance(array, np.ndarray):
        return 0
    return 1 + getattr(getattr(array, "device", None), "id", 0)


def _note_published(files: Mapping[int, Part]) -> None:
    for item in shelf.items() if files else ():
        for tile in item.thing.tiles.copy().values() if item.version != VARIABLE else ():
            if part := files.get(id(owner := _owner(tile))):
                _published[part] = item.name, item.version, weakref.ref(owner)


def _still_published(part: Part) -> Any:
    """Returns the buffer that a file was written from, if it can't have changed, or else `None`.

    So a session that goes back to a cut shares what it had opened, and doesn't double it.
    """
    name, version, owner = _published.get(part, ("", 0, bool))
    return owner() if shelf.find(name, version) else None


def _owner(array: Any) -> Any:
    return array.base if type(array) is type(array.base) is np.ndarray and array.size else array


def _is_raw(owner: Array) -> bool:
    """Tells whether a buffer can't come back as this array, and so comes back as bytes."""
    is_dense = _extent(owner.shape, owner.strides, owner.itemsize) == (0, owner.nbytes)
    is_known = owner.dtype in dtypes.BUILTIN.values() or dtypes.is_bfloat16(owner.dtype)
    return bool(owner.size) and not (owns_memory(owner) and is_dense and is_known)


def _owners(entries: Iterable[Entry]) -> dict[int, Any]:
    owners = [_owner(entry.array) for entry in entries if entry.array is not None]
    return {id(owner): owner for owner in owners}


def _extent(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """Returns the bytes that an array spans before its first element, and in all."""
    if not math.prod(shape):
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return -sum(min(0, reach) for reach in reaches), sum(map(abs, reaches)) + itemsize


def _bytes_under(array: Array) -> Array:
    """Returns the memory that an array spans, whatever its strides."""
    if array.flags.c_contiguous:
        return array.ravel().view(np.uint8)
    before, nbytes = _extent(array.shape, array.strides, array.itemsize)
    memory: Any = (ctypes.c_char * nbytes).from_address(array.ctypes.data - before)
    memory.owner = array
    return np.frombuffer(memory, np.uint8)


def _describe(array: Any, place: int) -> pb.Snapshot.Array:
    if (owner := _owner(array)) is array and (device_of(array) or not _is_raw(array)):
        return pb.Snapshot.Array(buffer=place)
    offset = array.ctypes.data - _bytes_under(owner).ctypes.data
    spec = wire.encode_spec(array)
    return pb.Snapshot.Array(buffer=place, tensor=spec, strides=array.strides, offset=offset)


def _viewed(owner: Any, view: pb.Snapshot.Array) -> Any:
    if not view.HasField("tensor"):
        return owner
    spec, order = wire.decode_spec(view.tensor), np.argsort(owner.strides)[::-1]
    memory = owner.transpose(order).reshape(-1).view(np.uint8)  # its views' base is `owner`
    return np.ndarray(spec.shape, spec.dtype, memory, view.offset, tuple(view.strides))


def _files_of(image: Image, values: Iterable[pb.Snapshot.Value]) -> Iterator[tuple[int, Part]]:
    """Yields the ids of the tensors whose buffers have a file to themselves, each with that."""
    for value in values:
        if value.HasField("array") and not value.is_variable:
            buffer = image.snapshot.buffers[value.array.buffer]
            if wire.decode_spec(buffer.tensor).nbytes >= _OWN_PART_BYTES:
                yield from ((id, image.parts[buffer.part]) for id in value.ids)
