"""One file that several workers write, each some boxes of its tensors.

One of them begins a draft, all write to it, and the first then publishes it. They share nothing
but the storage and a token, so any step may be another process's.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import hashlib
import math
import posixpath
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from farhand_core.dtypes import Array
from farhand_core.errors import MissingFileError
from farhand_core.files import access
from farhand_core.files.drafts import draft_name, sync
from farhand_core.files.formats import Format, format_of
from farhand_core.files.layouts import Advance, Contents, Layout, bands, pieces
from farhand_core.files.roots import Root
from farhand_core.specs import Box, TensorSpec


class Draft(abc.ABC):
    def __init__(self, root: Root, path: str, token: int, kind: Format) -> None:
        self._root = root
        self._path = path
        self._kind = kind
        self._name = draft_name(posixpath.basename(path), f"{token:016x}")
        self._token = f"{token:016x}"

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
def drafting(path: str, token: int) -> Iterator[Draft]:
    with access.located(path) as (root, place):
        kind = format_of(path)
        yield (_InPlace if kind.outline and root.has_drafts else _Staged)(root, place, token, kind)


class _InPlace(Draft):
    """Each box goes straight to where it will stay."""

    def begin(self, specs: Mapping[str, TensorSpec]) -> dict[str, int]:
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
        assert self._kind.outline
        with self._root.finish(self._path, self._token) as file:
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


@contextlib.contextmanager
def _shared() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise MissingFileError(
            "this worker can't see the draft that another has just begun. To write one file "
            "together, workers need the same storage as their --data-root"
        ) from None
