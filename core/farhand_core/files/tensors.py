"""Listing, loading and saving the tensors of a file, in the format that its name tells."""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from farhand_core import errors
from farhand_core.dtypes import Array
from farhand_core.files import access
from farhand_core.files.foreign.members import Site, blaming
from farhand_core.files.formats import INDEX, READERS, ending, format_of, library_of
from farhand_core.files.indexes import IndexReader
from farhand_core.files.layouts import Contents, Reader, Region, bands, checksum, is_whole
from farhand_core.files.roots import Root, Source, suffix_of
from farhand_core.files.visits import Visits
from farhand_core.specs import TensorSpec

_LISTED = 8
_NEAR_BYTES = 64 << 10  # reading through a gap of this size costs less than another read
_RUN_BYTES = 4 << 20

# How files start that are often found under another's name: the endings that they may have, if
# any, and what they are.
_IMPOSTORS = {
    rb"version https://git-lfs": (
        None,
        "a Git LFS pointer, and not the file itself. Run `git lfs pull` in its repository",
    ),
    rb"(?i)\s*<(!doctype html|html)": (
        None,
        "a web page, and not the file itself. Use the address that downloads it",
    ),
    rb"\x1f\x8b\x08": (None, "compressed with gzip. Unpack it first"),
    rb"\x93NUMPY": (".npy", "a .npy file, so its name has to end in that"),
    rb"PK\x03\x04": (".npz", "a zip file. If NumPy wrote it, its name has to end in .npz"),
    rb"\x89HDF": (
        ".h5 .hdf5 .he5 .nc .nc4 .cdf",
        "HDF5 or NetCDF, so its name has to end in .h5 or .nc",
    ),
    rb"CDF[\x01\x02\x05]": (".nc .nc4 .cdf", "classic NetCDF, so its name has to end in .nc"),
    rb"PAR1": (".parquet .pq", "Parquet, so its name has to end in .parquet"),
    rb"\x0e\x03\x13\x01": (None, "HDF4, which is not read. h4toh5 converts it"),
    rb"\xcd\xf3\x00\x01": (None, "NASA's CDF, which is not NetCDF, and is not read"),
    rb"GRIB": (None, "GRIB, which is not read. Convert it to NetCDF"),
    rb"ARROW1": (None, "Arrow's own format, which is not read. Convert it to Parquet"),
}


class Wanted(NamedTuple):
    """A tensor to load. `spec` and `crc32` are of all of it."""

    key: str
    spec: TensorSpec
    region: Region
    crc32: int | None


class Listing(NamedTuple):
    """A file's tensors, and for each other member the reason why it is not one.

    `stamp` changes when a file in a folder does. One at a URL is watched as it is read.
    """

    specs: dict[str, TensorSpec]
    others: dict[str, str]
    stamp: int = 0


class _Opened(NamedTuple):
    reader: Reader
    is_remote: bool
    sources: list[Source]


_visits = Visits[_Opened]()


def describe(path: str, keys: Sequence[str] | None, ticket: int | None = None) -> Listing:
    """Lists a file. `ticket` is that of a load that will follow, and need not fetch it anew."""
    listing = Listing({}, {})
    with _visits.paying((ticket, path), _open(path)) as visit:
        reader = visit.value.reader
        _check_has(reader, keys or ())
        for key in reader.keys() if keys is None else keys:
            try:
                listing.specs[key] = reader.spec(key)
            except errors.InvalidTypeError as error:
                if keys is not None:
                    raise
                listing.others[key] = str(error)
        visit.goes_on = ticket is not None and visit.value.is_remote and bool(listing.specs)
    return listing._replace(stamp=sum(source.stamp for source in visit.value.sources))


def load(path: str, wanted: Sequence[Wanted], ticket: int, *, is_last: bool = True) -> list[Array]:
    """Reads tensors. Until the one that `is_last`, loads with this ticket read the same version."""
    arrays = {}
    with _visits.paying((ticket, path), _open(path)) as visit, access.counting(ticket) as advance:
        reader = visit.value.reader
        _check_has(reader, [each.key for each in wanted])
        for key, spec, _, _ in wanted:
            if (found := reader.spec(key)) is not spec:
                raise errors.FileError(f"it has changed: {key!r} was {spec}, and is {found}")
        # In the file's order, which lets a disk or a cache read ahead.
        places = {key: place for place, key in enumerate(reader.keys())}
        for number in sorted(range(len(wanted)), key=lambda number: places[wanted[number].key]):
            key, spec, region, crc32 = wanted[number]
            arrays[number] = reader.read(key, region, advance)
            if crc32 is None:
                continue
            if is_whole(region, spec.shape):
                found_crc32 = checksum(arrays[number])
            else:
                found_crc32 = crc32 if reader.is_checked else _checksum_in(reader, key)
            if found_crc32 != crc32:
                raise errors.CorruptFileError(f"{key!r} doesn't match its checksum")
        visit.goes_on = not is_last
    return [arrays[number] for number in range(len(wanted))]


def load_rows(path: str, key: str, row: TensorSpec, numbers: Array, lane: Region) -> Array:
    """Reads a region of some rows. Those that lie close together in the file are read at once."""
    with _visits.paying((None, path), _open(path)) as visit:
        reader = visit.value.reader
        _check_has(reader, [key])
        spec = reader.spec(key)
        if not spec.ndim or TensorSpec(spec.shape[1:], spec.dtype) is not row:
            raise errors.FileError(f"it has changed: {key!r} had rows of {row}, and is {spec}")
        count = spec.shape[0]
        for extreme in (int(numbers.min()), int(numbers.max())) if numbers.size else ():
            if not -count <= extreme < count:
                raise errors.OutOfRangeError(f"row {extreme} is out of bounds for {count} rows")
        result = np.empty((len(numbers), *map(len, lane)), spec.dtype)
        if not result.size:
            return result
        numbers = numbers.astype(np.int64) % count
        order = np.argsort(numbers)
        ordered = numbers[order]
        is_apart = (np.diff(ordered) - 1) * row.nbytes > _NEAR_BYTES
        is_apart |= np.diff(ordered * row.nbytes // _RUN_BYTES) > 0
        for places in np.split(order, np.flatnonzero(is_apart) + 1):
            span = range(numbers[places[0]], numbers[places[-1]] + 1)
            run = reader.read(key, (span, *lane), lambda _: None)
            result[places] = run[numbers[places] - span.start]
        return result


def save(path: str, arrays: Mapping[str, Array], ticket: int) -> None:
    with access.located(path) as (root, place):
        write = format_of(path).write
        with access.counting(ticket) as advance, root.create(place) as file:
            write(file, {key: Contents.of(array) for key, array in arrays.items()}, advance)


def _checksum_in(reader: Reader, key: str) -> int:
    crc32 = 0
    for band in bands(reader.spec(key)):
        crc32 = checksum(reader.read(key, band, lambda _: None), crc32)
    return crc32


def _open(path: str) -> Generator[_Opened]:
    # The shards stay open with their index, so that a change in any is noticed at the end.
    with access.located(path) as (root, place), contextlib.ExitStack() as files:
        sources: list[Source] = []

        def open_shard(name: str) -> Reader:
            beside = posixpath.join(posixpath.dirname(place), name)
            return files.enter_context(reading(root, beside, name, sources))

        if suffix_of(path) == INDEX:
            sources.append(source := files.enter_context(root.open(place)))
            with _unmasking(sources, INDEX):
                reader: Reader = IndexReader(source, open_shard)
        else:
            reader = files.enter_context(reading(root, place, path, sources))
        yield _Opened(reader, root.is_remote, sources)


@contextlib.contextmanager
def reading(root: Root, place: str, name: str, sources: list[Source]) -> Iterator[Reader]:
    """Opens a file in the format that `name` tells, and adds what it opens to `sources`."""
    suffix, site = ending(name), Site(root, place, sources)
    with contextlib.ExitStack() as files:
        if suffix in READERS:
            source = files.enter_context(site.open())
            with _unmasking([source], suffix):
                reader = READERS[suffix](source)
            yield reader
            return
        library = library_of(name)
        with _unmasking(sources, suffix), blaming(library.NAME):
            reader = library.read(site, files)
        with blaming(library.NAME):
            yield reader


@contextlib.contextmanager
def _unmasking(sources: list[Source], suffix: str) -> Iterator[None]:
    """If a file turns out not to be of its format, says what it is instead."""
    try:
        yield
    except errors.CorruptFileError:
        start = sources[-1].read(0, min(sources[-1].size, 64)) if sources else b""
        for pattern, (own_suffix, what) in _IMPOSTORS.items():
            if re.match(pattern, start) and suffix not in (own_suffix or "").split():
                raise errors.CorruptFileError(f"it is {what}") from None
        raise


def _check_has(reader: Reader, keys: Sequence[str]) -> None:
    known = reader.keys()
    if missing := set(keys).difference(known):
        listed = ", ".join(map(repr, known[:_LISTED])) + (", ..." if len(known) > _LISTED else "")
        raise errors.NotFoundError(f"it has no tensor {min(missing)!r}, only {listed or 'none'}")
