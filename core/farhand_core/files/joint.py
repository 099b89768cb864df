"""One file that several workers write, each some boxes of its tensors.

One of them begins a draft, all write to it, and the first then publishes it. They share nothing
but the storage and a token, so any step may be another process's.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import hashlib
import json
import math
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from farhand_core.dtypes import Array
from farhand_core.errors import AlreadyExistsError, MissingFileError, UnsupportedError
from farhand_core.files import access
from farhand_core.files.drafts import draft_name, sync
from farhand_core.files.formats import Format, format_of, is_zarr, library_of
from farhand_core.files.layouts import Advance, Contents, Layout, bands, pieces
from farhand_core.files.roots import Root
from farhand_core.files.skeletons import Notes
from farhand_core.specs import Box, TensorSpec


class Draft(abc.ABC):
    def __init__(self, root: Root, path: str, token: int, notes: Notes) -> None:
        self._root = root
        self._path = path
        self._notes = notes
        self._name = draft_name(posixpath.basename(path), f"{token:016x}")
        self._token = f"{token:016x}"

    @functools.cached_property
    def _kind(self) -> Format:
        return format_of(self._path, self._notes)

    @abc.abstractmethod
    def begin(self, specs: Mapping[str, TensorSpec]) -> dict[str, int]:
        """Returns a number for each tensor, by which `write` finds its place."""

    @abc.abstractmethod
    def write(self, place: int, spec: TensorSpec, box: Box, array: Array, advance: Advance) -> None:
        """Stores a box of a tensor, and returns once it would outlast a power cut."""

    @abc.abstractmethod
    def publish(self, specs: Mapping[str, TensorSpec], boxes: Mapping[str, Sequence[Box]]) -> None:
        """Makes the file appear, once all those boxes have been written."""

    @abc.abstractmethod
    def discard(self) -> None:
        """Removes all that has been written so far."""


@contextlib.contextmanager
def drafting(path: str, token: int, notes: Notes | None = None) -> Iterator[Draft]:
    """Only `begin` and `publish` need the notes."""
    with access.located(path) as (root, place):
        kind: type[Draft] = _Chunked
        if not is_zarr(path):
            _, outline, skeleton = format_of(path)
            kind = _InPlace if (outline or skeleton) and root.has_drafts else _Staged
        yield kind(root, place, token, notes or {})


class _InPlace(Draft):
    """Each box goes straight to where it will stay."""

    def begin(self, specs: Mapping[str, TensorSpec]) -> dict[str, int]:
        if self._kind.skeleton:
            skeleton = self._kind.skeleton(specs)
            with self._root.draft(self._path, self._token, is_new=True) as file:
                file.truncate(skeleton.size)
                for offset, data in skeleton.gaps.items():
                    file.seek(offset)
                    file.write(data)
            return skeleton.offsets
        assert self._kind.outline
        header, offsets = self._kind.outline(specs, None)
        with self._root.draft(self._path, self._token, is_new=True) as file:
            file.truncate(len(header) + sum(spec.nbytes for spec in specs.values()))
        return {key: len(header) + offset for key, offset in offsets.items()}

    def write(self, place: int, spec: TensorSpec, box: Box, array: Array, advance: Advance) -> None:
        cut = [axis for axis, size in enumerate(spec.shape) if array.shape[axis] < size]
        strides = [math.prod(spec.shape[axis + 1 :]) * array.itemsize for axis in range(spec.ndim)]
        first = place + sum(start * stride for (start, _), stride in zip(box, strides, strict=True))
        with _shared(), self._root.draft(self._path, self._token) as file:
            for index in np.ndindex(array.shape[: max(cut, default=0)]):
                file.seek(first + sum(map(math.prod, zip(index, strides, strict=False))))
                for piece in pieces(array[(*index, ...)]):
                    file.write(piece)
                    advance(len(piece))
            file.flush()
            sync(file.fileno())

    def publish(self, specs: Mapping[str, TensorSpec], boxes: Mapping[str, Sequence[Box]]) -> None:
        with self._root.finish(self._path, self._token) as file:
            if not self._kind.outline:
                return
            file.seek(len(self._kind.outline(specs, None)[0]))
            data = (memoryview(x) for x in iter(functools.partial(file.read, 1 << 20), b""))
            header, _ = self._kind.outline(specs, data)
            file.seek(0)
            file.write(header)

    def discard(self) -> None:
        self._root.discard(self._path, self._token)


class _Staged(Draft):
    """Each box is a file of its own, until one worker streams them all into the real one."""

    def begin(self, specs: Mapping[str, TensorSpec]) -> dict[str, int]:
        with self._root.create(self._beside(self._name)):
            return {key: number for number, key in enumerate(specs)}

    def write(self, place: int, spec: TensorSpec, box: Box, array: Array, advance: Advance) -> None:
        with _shared(), self._root.open(self._beside(self._name)):
            pass
        with self._root.create(self._part(place, box), is_private=True) as file:
            for piece in pieces(array):
                file.write(piece)
                advance(len(piece))

    def publish(self, specs: Mapping[str, TensorSpec], boxes: Mapping[str, Sequence[Box]]) -> None:
        contents = {
            key: Contents(spec, functools.partial(self._stitched, place, spec, boxes[key]))
            for place, (key, spec) in enumerate(specs.items())
        }
        with self._root.create(self._path) as file:
            self._kind.write(file, contents, lambda _: None)
        with contextlib.suppress(OSError):  # the file is there, and so the save has succeeded
            self.discard()

    def discard(self) -> None:
        for name in self._root.names(posixpath.dirname(self._path)):
            if name.startswith(self._name):
                with contextlib.suppress(FileNotFoundError):
                    self._root.remove(self._beside(name))

    def _stitched(self, place: int, spec: TensorSpec, boxes: Sequence[Box]) -> Iterator[memoryview]:
        for band in bands(spec):
            array = np.empty(list(map(len, band)), spec.dtype)
            for box in boxes:
                pairs = list(zip(band, box, strict=True))
                spans = [(max(x.start, a), min(x.stop, b), x.start, a) for x, (a, b) in pairs]
                if all(start < stop for start, stop, *_ in spans):
                    layout = Layout(TensorSpec([b - a for a, b in box], spec.dtype), 0)
                    region = tuple([range(a - at, b - at) for a, b, _, at in spans])
                    with self._root.open(self._part(place, box)) as source:
                        part = layout.read(source, region, lambda _: None)
                    array[tuple([slice(a - at, b - at) for a, b, at, _ in spans])] = part
            yield from pieces(array)

    def _part(self, place: int, box: Box) -> str:
        digest = hashlib.blake2b(repr([*map(tuple, box)]).encode(), digest_size=8).hexdigest()
        return self._beside(f"{self._name}-{place}-{digest}")

    def _beside(self, name: str) -> str:
        return posixpath.join(posixpath.dirname(self._path), name)


class _Chunked(Draft):
    """A Zarr store. Each box is whole chunks, and the metadata comes last.

    In a folder it has a hidden name until then. An object store can't rename, so there it is
    written in its place, and may not replace another.
    """

    def begin(self, specs: Mapping[str, TensorSpec]) -> dict[str, int]:
        writer = self._writer(self._notes)
        writer.describe(specs)
        self._check_replaceable()
        writer.check_groups_above(self._path)
        with self._root.create(self._marker) as file:
            file.write(json.dumps([list(specs), {**self._notes, "texts": {}}]).encode())
        return {key: number for number, key in enumerate(specs)}

    def write(self, place: int, spec: TensorSpec, box: Box, array: Array, advance: Advance) -> None:
        with _shared(), self._root.open(self._marker) as source:
            keys, notes = json.loads(source.read(0, source.size))
        writer = self._writer(notes)
        writer.write(keys[place], spec, box, array, advance)

    def publish(self, specs: Mapping[str, TensorSpec], boxes: Mapping[str, Sequence[Box]]) -> None:
        self._check_replaceable()
        self._writer(self._notes).finish(specs)
        self._root.remove(self._marker)
        if self._folder != self._path:
            self._root.exchange(self._folder, self._path)

    def discard(self) -> None:
        if self._folder != self._path or self._root.has(self._marker):
            self._root.remove_folder(self._folder)

    @property
    def _folder(self) -> str:
        hidden = posixpath.join(posixpath.dirname(self._path), self._name)
        return hidden if self._root.has_drafts else self._path

    @property
    def _marker(self) -> str:
        return posixpath.join(self._folder, f".draft-{self._token}")

    def _writer(self, notes: Notes) -> Any:
        return library_of("store.zarr").Writer(self._root, self._folder, notes)

    def _check_replaceable(self) -> None:
        if not self._root.has_listings:
            raise UnsupportedError("files can be read over HTTP, but not written")
        try:
            names = set(self._root.names(self._path))
        except FileNotFoundError:
            return
        if not names or f".draft-{self._token}" in names:
            return
        if not self._root.has_drafts:
            raise AlreadyExistsError(
                "it is there already, and an object store can't replace a folder all at once. "
                "Remove it first, or choose another name"
            )
        if not names & {"zarr.json", ".zarray", ".zgroup"}:
            raise AlreadyExistsError("it is a folder, but no Zarr store, so it is not replaced")


@contextlib.contextmanager
def _shared() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise MissingFileError(
            "this worker can't see the draft that another has just begun. To write one file "
            "together, workers need the same storage as their --data-root"
        ) from None
