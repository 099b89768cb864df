"""A variable of a dataset, which stays in its files until it is first used."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from xarray.backends import BackendArray
from xarray.core import indexing

from farhand._files import jobs, sources
from farhand._libraries.hooks import UnreadTensor
from farhand._runtime import composites
from farhand._runtime.device import Device, TensorHandle
from farhand._sharding.layouts import places_within
from farhand._tensor.tensor import Tensor
from farhand_core.dtypes import DType
from farhand_core.errors import FileError
from farhand_core.ops import files as ops
from farhand_core.specs import TensorSpec


class Part(NamedTuple):
    """What one file has of a variable, from `origin` on. `coding` says how to decode it."""

    path: str
    stamp: int
    key: str
    shape: tuple[int, ...]
    coding: dict[str, Any]
    origin: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Stored:
    """`picks` has the positions to read along each axis, or one position for an axis to drop."""

    device: Device
    dtype: DType
    parts: Sequence[Part]
    picks: tuple[range | int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([len(pick) for pick in self.picks if isinstance(pick, range)])

    def sliced(self, key: Sequence[Any]) -> Stored:
        keys = iter(indexing.expanded_indexer(tuple(key), len(self.shape)))
        picks = [pick[next(keys)] if isinstance(pick, range) else pick for pick in self.picks]
        return dataclasses.replace(self, picks=tuple(picks))

    def load(self) -> Tensor:
        with jobs.outside_scopes("reading a dataset's variable"):
            shares = [Tensor(self._load_on(leaf)) for leaf in composites.leaves(self.device)]
            whole: Tensor = composites.join(self.device, iter(shares))._as_array()
        return whole

    def _load_on(self, target: Device) -> TensorHandle:
        tiling, work = target._tiling(TensorSpec(self.shape, self.dtype)), []
        stamps: dict[str, int] = {}
        for box, host in tiling:
            tile = self.sliced([slice(*ends) for ends in box])
            spans = [x if isinstance(x, range) else range(x, x + 1) for x in tile.picks]
            reads = list(self._reads(spans, stamps))
            plan = host._upload(jobs.as_json([list(map(len, spans)), reads]))
            attrs = {"shape": tile.shape, "dtype": self.dtype}
            nbytes = TensorSpec(tile.shape, self.dtype).nbytes
            work.append(jobs.Job(ops.LOAD_TILE, host, [plan], attrs, nbytes))
        tiles = jobs.run(f"Loading {self.parts[0].key!r}", work)
        for host in {job.device for job in work}:
            sources.note(stamps, host)
        # All who have read then saw one version, if it is still the one that was opened.
        now = jobs.ask_json(ops.STAMP_FILES, jobs.first_host(self.device), [*stamps])
        for (path, stamp), found in zip(stamps.items(), now, strict=True):
            if found != stamp:
                raise FileError(f"{path!r}: it has changed since it was opened")
        pairs = zip(tiling, tiles, strict=True)
        return target._from_tiles([(box, tile.handle) for (box, _), (tile,) in pairs])

    def _reads(self, spans: list[range], stamps: dict[str, int]) -> Iterator[dict[str, Any]]:
        for part in self.parts:
            box = list(map(places_within, spans, part.origin, part.shape))
            if all(start < stop for start, stop in box):
                stamps[part.path] = part.stamp
                own = [span[slice(*ends)] for span, ends in zip(spans, box, strict=True)]
                region = [
                    (x.start - at, x.stop - at, x.step)
                    for x, at in zip(own, part.origin, strict=True)
                ]
                yield part._asdict() | {"box": box, "region": region}


class Unread(indexing.ExplicitlyIndexedNDArrayMixin, UnreadTensor):  # type: ignore[misc]
    """To xarray, a lazy array like those of its own backends. It becomes a tensor, once."""

    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self._tensor: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def dtype(self) -> DType:
        return self.stored.dtype

    def get_duck_array(self) -> Tensor:
        if self._tensor is None:
            self._tensor = self.stored.load()
        return self._tensor

    def transpose(self, order: Sequence[int]) -> Any:
        return np.transpose(self.get_duck_array(), order)

    def __getitem__(self, key: Any) -> Any:
        if self._tensor is None:
            part = self.stored.sliced(key.tuple)
            return self if part == self.stored else Unread(part)
        return self._adapter()[key]

    def _oindex_get(self, key: Any) -> Any:
        if self._tensor is None:  # slices narrow what is read, as they do by themselves
            is_slice = [isinstance(x, slice) for x in key.tuple]
            part = self[
                indexing.BasicIndexer(
                    tuple(x if s else slice(None) for x, s in zip(key.tuple, is_slice, strict=True))
                )
            ]
            rest = tuple(slice(None) if s else x for x, s in zip(key.tuple, is_slice, strict=True))
            return part._adapter().oindex[indexing.OuterIndexer(rest)]
        return self._adapter().oindex[key]

    def _vindex_get(self, key: Any) -> Any:
        return self._adapter().vindex[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._adapter()[key] = value

    def _oindex_set(self, key: Any, value: Any) -> None:
        self._adapter().oindex[key] = value

    def _vindex_set(self, key: Any, value: Any) -> None:
        self._adapter().vindex[key] = value

    def _repr_inline_(self, max_width: int) -> str:
        return "..." if self._tensor is None else "<Tensor>"

    def _adapter(self) -> Any:
        return indexing.as_indexable(self.get_duck_array())


class Fetched(BackendArray):  # type: ignore[misc]
    """A variable that the client needs for itself, such as a coordinate."""

    def __init__(self, stored: Stored) -> None:
        self._stored, self.shape, self.dtype = stored, stored.shape, stored.dtype

    def __getitem__(self, key: Any) -> Any:
        basic = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, basic, self._fetch)

    def _fetch(self, key: Sequence[Any]) -> Any:
        return self._stored.sliced(key).load().numpy().copy()
