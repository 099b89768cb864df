"""HDF5, through h5py. Links are followed here, since the library would follow them anywhere."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import h5py
import numpy as np

from farhand_core.errors import CorruptFileError, FarhandError, LimitExceededError
from farhand_core.files import access
from farhand_core.files.foreign import inflation, members
from farhand_core.files.foreign.members import Library, Member, Site, Slices, unreadable
from farhand_core.files.roots import Source, SourceFile
from farhand_core.files.skeletons import Notes, Skeleton, SparseFile
from farhand_core.specs import TensorSpec

NAME = "HDF5"

_MAX_HOPS = 16  # the library's own limit
_DEFLATE = h5py.h5z.FILTER_DEFLATE
_MAX_INFLATION = 1032  # which no stream of deflate's exceeds
_MAX_NAMES = 1_000_000
_FILTERS = {307: "bzip2", 32001: "Blosc", 32004: "LZ4", 32008: "bitshuffle", 32015: "Zstandard"}


class Hdf5Reader(Library):
    """Its keys are the paths of datasets, by every link that doesn't lead in a circle.

    Attributes:
        is_self_contained: Whether nothing that `keys` has met refers to another file.
    """

    def __init__(self, site: Site, files: contextlib.ExitStack, source: Source) -> None:
        self._files = files
        self._opened: dict[str, Any] = {}
        self._site = site
        self._names = 0
        self._open(site, source)
        self.is_self_contained = True

    def keys(self) -> list[str]:
        return list(self._found)

    def member(self, key: str) -> Member:
        if isinstance(dataset := self._found[key], str):
            raise unreadable(key, dataset)
        read = slicer(key, dataset)
        try:
            dtype = dataset.dtype
        except (TypeError, ValueError) as error:
            raise unreadable(key, f"has a type that NumPy lacks: {error}") from None
        # Each element of an array type is more axes.
        shape, rank = dataset.shape + dtype.shape, len(dataset.shape)
        chunks = dataset.chunks and dataset.chunks + dtype.shape

        def get(at: Slices) -> Any:
            return members.part_of(np.asarray(read(at[:rank])), at[rank:])

        return Member(shape, dtype.base, get, chunks)

    @functools.cached_property
    def _found(self) -> dict[str, Any]:
        """Each dataset, or why a link leads to none."""
        return dict(self._walk(self._site, self._open(self._site), "", ()))

    def _walk(
        self, site: Site, group: Any, prefix: str, above: tuple[Any, ...]
    ) -> Iterator[tuple[str, Any]]:
        above = (*above, group)
        for name in group:
            self._names += 1
            if self._names > _MAX_NAMES:
                raise LimitExceededError(f"its links give over {_MAX_NAMES:,} names")
            key = prefix + (name if isinstance(name, str) else name.decode(errors="replace"))
            try:
                where, found = self._follow(site, group, name, iter(range(_MAX_HOPS)))
            except (FarhandError, FileNotFoundError) as error:
                why = error if isinstance(error, FarhandError) else "there is no such file"
                yield key, f"is a link that can't be followed: {why}"
                continue
            if isinstance(found, h5py.Dataset):
                self.is_self_contained &= not _elsewhere(found)
                yield key, found
            elif isinstance(found, h5py.Group) and found not in above:
                yield from self._walk(where, found, f"{key}/", above)

    def _follow(self, site: Site, group: Any, name: Any, hops: Iterator[int]) -> tuple[Site, Any]:
        """Returns what one name in a group leads to, and the file that has it."""
        links, encoded = group.id.links, name.encode() if isinstance(name, str) else name
        if not links.exists(encoded):
            raise CorruptFileError(f"there is no {name!r}")
        kind = links.get_info(encoded).type
        if kind == h5py.h5l.TYPE_HARD:
            return site, group[name]
        if next(hops, None) is None:
            raise CorruptFileError("it leads in a circle")
        self.is_self_contained &= kind == h5py.h5l.TYPE_SOFT
        if kind == h5py.h5l.TYPE_EXTERNAL:
            file, path = links.get_val(encoded)
            site = site.beside(file.decode())
            group = self._open(site)
        elif kind == h5py.h5l.TYPE_SOFT:
            path = links.get_val(encoded)
            group = self._open(site) if path.startswith(b"/") else group
        else:
            raise CorruptFileError("its kind is one that a program has defined")
        for step in path.split(b"/"):
            if not isinstance(group, h5py.Group):
                raise CorruptFileError("it leads through a dataset")
            if step not in (b"", b"."):
                site, group = self._follow(site, group, step, hops)
        return site, group

    def _open(self, site: Site, source: Source | None = None) -> Any:
        if site.path not in self._opened:
            source = source or self._files.enter_context(site.open())
            # Reads end at the borders of chunks, so a cache for each dataset would only take room.
            file = h5py.File(SourceFile(source), "r", rdcc_nbytes=0)
            self._opened[site.path] = self._files.enter_context(file)["/"]
        return self._opened[site.path]


def slicer(key: str, dataset: Any) -> Callable[[Slices], Any]:
    """Returns what reads slices of a dataset, or raises if that can't or mustn't be done."""
    if why := _elsewhere(dataset):
        raise unreadable(key, f"{why}, and those are never opened. Load them, or run h5repack")
    if dataset.shape is None:
        raise unreadable(key, "has no shape, and no data")
    properties = dataset.id.get_create_plist()
    filters = [properties.get_filter(n)[0] for n in range(properties.get_nfilters())]
    for code in filters:
        if not h5py.h5z.filter_avail(code):
            raise unreadable(
                key,
                f"needs HDF5's filter {_FILTERS.get(code, code)}. Install hdf5plugin, and start "
                "the worker with --plugin hdf5plugin",
            )
    if filters and dataset.chunks:
        members.check_chunk(key, math.prod(dataset.chunks) * dataset.id.get_type().get_size())
    if _DEFLATE not in filters:
        return lambda at: dataset[at]
    if set(filters[filters.index(_DEFLATE) + 1 :]) - {h5py.h5z.FILTER_FLETCHER32}:
        raise unreadable(key, "is packed again after gzip, so its size can't be checked")
    return functools.partial(_inflated, dataset, 1 << filters.index(_DEFLATE))


def _inflated(dataset: Any, unpacked_bit: int, at: Slices) -> Any:
    """The library inflates a chunk to any size, so one that could pass the limit is tried first."""
    corners = [
        range(x.start // size * size, x.stop, size)
        if x.step <= size
        else [position // size * size for position in range(x.start, x.stop, x.step)]
        for x, size in zip(at, dataset.chunks, strict=True)
    ]
    nbytes = math.prod(dataset.chunks) * max(16, dataset.id.get_type().get_size())
    for corner in itertools.product(*corners):
        try:
            skipped, data = dataset.id.read_direct_chunk(corner)
        except RuntimeError:  # it was never written
            continue
        if not skipped & unpacked_bit and len(data) * _MAX_INFLATION > access.max_chunk_bytes:
            inflation.inflated("zlib", {}, memoryview(data), nbytes + (1 << 20))
    return dataset[at]


def _elsewhere(dataset: Any) -> str | None:
    """This comes first, since even asking for a virtual dataset's shape may open its sources."""
    if dataset.is_virtual:
        return "is a virtual dataset, which names other datasets and files"
    return "has external storage, which names other files" if dataset.external else None


def read(site: Site, files: contextlib.ExitStack) -> Library:
    return Hdf5Reader(site, files, files.enter_context(site.open()))


def skeleton(specs: Mapping[str, TensorSpec], notes: Notes) -> Skeleton:
    members.check_keys(list(specs))
    sparse, offsets = SparseFile(), {}
    with h5py.File(sparse, "w", track_order=True) as file:
        for key, spec in specs.items():
            members.check_storable(NAME, key, spec.dtype)
            offsets[key] = placed(
                file.create_dataset(key, spec.shape, spec.dtype, fill_time="never")
            )
    return sparse.skeleton(offsets, specs)


def placed(dataset: Any) -> int:
    """Returns where a contiguous dataset starts. It has no place until something is written."""
    if not dataset.size:
        return 0
    dataset[(0,) * dataset.ndim] = dataset.dtype.type()
    return int(dataset.id.get_offset())
