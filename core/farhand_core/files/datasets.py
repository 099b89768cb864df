"""A worker's half of `open_dataset`: what files hold, and tiles, decoded as they are read."""

from __future__ import annotations

import contextlib
import fnmatch
import math
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from farhand_core import errors
from farhand_core.dtypes import Array
from farhand_core.files import access, formats, tensors
from farhand_core.files.foreign.members import Library, Member, Site, part_of
from farhand_core.files.layouts import Advance
from farhand_core.files.packing import pack, pack_all, unpack_all
from farhand_core.files.roots import Root, Source, is_http

_SMALL = 4096  # elements, which cost less to send along than to ask for
_MAX_SENT = 1 << 22


def matches(pattern: str) -> list[str]:
    """Returns the paths that fit a pattern, in order. A file of that very name is the only one."""
    if is_http(pattern) or not re.search(r"[*?\[]", pattern):
        return [pattern]
    steps = pattern.rstrip("/").split("/")
    first = next(n for n, step in enumerate(steps) if re.search(r"[*?\[]", step))
    start = "/".join([*steps[:first], ""])
    with access.located(start + steps[first]) as (root, place):
        found = sorted(_below(root, posixpath.dirname(place), steps[first:]))
        if not found:
            raise errors.MissingFileError("no file fits this pattern")
    return [start + path for path in found]


def catalog(path: str, group: str, dropped: Sequence[str]) -> dict[str, Any]:
    """Describes a group's variables, with the values of those that the client needs at once."""
    with _opened(path) as (library, sources):
        variables = {}
        attributes = pack_all(library.attributes(group))
        for key in library.keys():  # noqa: SIM118
            folder, name = posixpath.split(key)
            if folder == group and name not in dropped:
                try:
                    variables[name] = _entry(key, library.member(key))
                except errors.InvalidTypeError as error:
                    raise type(error)(f"{error}. drop_variables= leaves it out") from None
        return {"attributes": attributes, "variables": variables, "stamp": sources[0].stamp}


def stamp(path: str) -> int:
    with access.located(path) as (root, place):
        site = Site(root, place, [])
        if formats.is_zarr(path):
            site = formats.library_of(path).top_document(site)
        with site.open() as source:
            return source.stamp


def fill(tile: Array, parts: Sequence[dict[str, Any]], ticket: int) -> None:
    with access.counting(ticket) as advance:
        for part in parts:
            _read_into(tile, part, advance)


def _read_into(tile: Array, part: dict[str, Any], advance: Advance) -> None:
    """Fills the `box` of a tile from a `region` of a variable."""
    target = part_of(tile, [slice(*ends) for ends in part["box"]])
    with _opened(part["path"]) as (library, _):
        member = library.member(part["key"]) if part["key"] in library.keys() else None  # noqa: SIM118
        if member is None or list(member.shape) != part["shape"]:
            raise errors.FileError("it has changed since it was opened")
        coding = unpack_all(part["coding"])
        for places, block in member.blocks(tuple([range(*span) for span in part["region"]])):
            _decode(block, part_of(target, places), **coding)
            advance(block.size * tile.itemsize)


def _decode(
    raw: Array,
    out: Array,
    *,
    dtype: str,
    stored_as: str | None = None,
    missing: Sequence[Any] = (),
    scale_factor: Any = None,
    add_offset: Any = None,
) -> None:
    """Takes xarray's steps, in its order and in the `dtype` that it chose."""
    values = out if out.dtype == dtype else np.empty(out.shape, dtype)
    values[...] = raw if stored_as is None else raw.astype(stored_as)
    for value in missing:
        np.copyto(values, np.nan, where=values == value)
    if scale_factor is not None:
        values *= scale_factor
    if add_offset is not None:
        values += add_offset
    if values is not out:
        out[...] = values


@contextlib.contextmanager
def _opened(path: str) -> Iterator[tuple[Library, list[Source]]]:
    sources: list[Source] = []
    with access.located(path) as (root, place):
        # NetCDF's reader knows how HDF5 names axes.
        name = "dataset.nc" if formats.LIBRARIES.get(formats.ending(path)) == "hdf5" else path
        with tensors.reading(root, place, name, sources) as reader:
            if not isinstance(reader, Library):
                raise errors.InvalidArgumentError("it has no named axes; read it with fh.io.load")
            yield reader, sources


def _entry(key: str, member: Member) -> dict[str, Any]:
    assert member.notes
    axes, attributes = member.notes()
    entry = {"key": key, "axes": list(axes), "attributes": pack_all(attributes)}
    size, is_numeric = math.prod(member.shape), member.dtype.kind in "biufc"
    if not is_numeric and size > _MAX_SENT:
        raise errors.InvalidTypeError(f"{key!r} has over {_MAX_SENT:,} values that are no numbers")
    if size <= _SMALL or not is_numeric:
        values = np.empty(
            member.shape, member.dtype.newbyteorder("=") if is_numeric else member.dtype
        )
        for places, block in member.blocks(()):
            part_of(values, places)[...] = block
        entry["values"] = pack(values)
    return entry | {"shape": member.shape, "dtype": member.dtype.name if is_numeric else None}


def _below(root: Root, folder: str, steps: list[str]) -> set[str]:
    if not steps:
        return {""}
    try:
        names = root.names(folder)
    except (FileNotFoundError, NotADirectoryError):
        return set()
    step, rest = steps[0], steps[1:]
    if step == "**":
        raise errors.InvalidArgumentError("a pattern has no '**'. Write '*/' for each level")
    fitting = [x for x in names if fnmatch.fnmatchcase(x, step) and x[0] != "."]
    return {
        posixpath.join(name, path).rstrip("/")
        for name in ([step] if step in names else fitting)
        for path in _below(root, posixpath.join(folder, name), rest)
    }
