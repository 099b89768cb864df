"""Zarr 2 and 3, through zarr."""

from __future__ import annotations

import base64
import contextlib
import functools
import json
import posixpath
import struct
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import zarr

from farhand_core import errors
from farhand_core.dtypes import Array
from farhand_core.files.foreign import members
from farhand_core.files.foreign.members import Library, Member, Site, unreadable
from farhand_core.files.foreign.zarr_codecs import guarded, refusal
from farhand_core.files.foreign.zarr_stores import DOCUMENTS, RootStore
from farhand_core.files.layouts import Advance
from farhand_core.files.packing import unpack, unpack_all
from farhand_core.files.roots import Root, Source, changed
from farhand_core.files.skeletons import Notes
from farhand_core.specs import Box, TensorSpec

NAME = "Zarr"

_AXES = "_ARRAY_DIMENSIONS"  # where xarray keeps their names in version 2
_MAX_DEPTH = 32


class ZarrReader(Library):
    """A store that is one array has the key ""."""

    def __init__(self, site: Site, version: int) -> None:
        store = RootStore(site.root, site.path, read_only=True)
        self._site = site
        try:
            self._top = zarr.open(store, mode="r", zarr_format=version)
        except ValueError as error:
            if "'pickle'" not in str(error):  # with which zarr itself takes no dtype
                raise
            raise refusal("", "pickle") from None
        self._arrays = dict(self._walk(self._top, ""))

    def keys(self) -> list[str]:
        return list(self._arrays)

    def member(self, key: str) -> Member:
        if isinstance(array := self._arrays[key], str):
            raise unreadable(key, array)
        notes = functools.partial(_notes, key, array)
        return Member(
            array.shape, array.dtype, guarded(key, array).__getitem__, array.chunks, notes
        )

    def attributes(self, group: str) -> dict[str, Any]:
        if "" in self._arrays:
            raise errors.InvalidArgumentError("it is one array, so read it with fh.io.load")
        if not isinstance(found := self._top.get(group) if group else self._top, zarr.Group):
            raise errors.NotFoundError(f"it has no group {group!r}")
        return dict(found.attrs)

    def _names(self, key: str) -> list[str]:
        if not self._site.root.has_listings:
            raise errors.UnsupportedError("over HTTP, a group needs consolidated metadata")
        return sorted(self._site.root.names(self._site.inside(key).path))

    def _walk(self, node: Any, key: str) -> Iterator[tuple[str, Any]]:
        if not isinstance(node, zarr.Group):
            yield key, node
            return
        if key.count("/") > _MAX_DEPTH:
            raise errors.LimitExceededError(f"its groups nest over {_MAX_DEPTH} deep")
        if listed := node.metadata.consolidated_metadata:
            names = sorted(listed.metadata)
        else:
            names = [x for x in self._names(key) if x not in DOCUMENTS and x[0] != "."]
        for name in names:
            try:
                child = node[name]
            except KeyError:  # some other file
                continue
            except (errors.FarhandError, json.JSONDecodeError):
                raise
            except (TypeError, ValueError) as error:
                child = f"is an array that zarr can't open: {error}"
            yield from self._walk(child, posixpath.join(key, name))


def read(site: Site, files: contextlib.ExitStack) -> Library:
    document = top_document(site)
    # A chunk that is gone reads as the fill value, so a store that was replaced has to be noticed.
    files.enter_context(_unreplaced(document, files.enter_context(document.open())))
    return ZarrReader(site, 3 if document.path.endswith("zarr.json") else 2)


def top_document(site: Site) -> Site:
    with contextlib.suppress(NotADirectoryError):
        for name in DOCUMENTS[:3]:
            if site.root.has(site.inside(name).path):
                return site.inside(name)
        if not site.root.is_remote and site.root.names(site.path):
            raise errors.CorruptFileError("it has no zarr.json, .zarray or .zgroup, so is not Zarr")
        raise FileNotFoundError
    raise errors.CorruptFileError("it is a file, and a Zarr store is a folder. Unpack it first")


@contextlib.contextmanager
def _unreplaced(document: Site, source: Source) -> Iterator[None]:
    yield
    with document.root.open(document.path) as now:
        if now.stamp != source.stamp:
            raise changed()


def _notes(key: str, array: Any) -> tuple[Sequence[str], dict[str, Any]]:
    """Returns axes and attributes by xarray's conventions."""
    attributes = {k: x for k, x in array.attrs.items() if not k.lower().startswith("_nc")}
    if array.metadata.zarr_format == 2:
        axes = attributes.pop(_AXES, ())
        attributes |= {} if array.fill_value is None else {"_FillValue": array.fill_value}
    else:
        axes, fill = array.metadata.dimension_names or (), attributes.get("_FillValue")
        if array.dtype.kind in "fc" and isinstance(fill, str | list):
            parts = [struct.unpack("<d", base64.b64decode(x))[0] for x in np.ravel(fill)]
            attributes["_FillValue"] = complex(*parts) if parts[1:] else parts[0]
    if len(axes) != array.ndim or None in axes:
        raise errors.InvalidArgumentError(f"{key!r} has no names for its axes; use fh.io.load")
    return axes, attributes


class Writer:
    """Makes the same metadata in each process, so that each can write whole chunks on its own."""

    def __init__(self, root: Root, folder: str, notes: Notes) -> None:
        self._store = RootStore(root, folder, read_only=False)
        self._root = root
        self._notes = notes
        self._version = notes["zarr_format"]

    def describe(self, specs: Mapping[str, TensorSpec]) -> None:
        """Makes all the metadata, and so raises if there is anything that Zarr can't hold."""
        texts = self._notes.get("texts", {})
        if "" not in specs:
            members.check_keys([*specs, *texts])
            zarr.create_group(self._store, zarr_format=self._version, attributes=self._plain(""))
        for key, spec in specs.items():
            if set(key.split("/")) & set(DOCUMENTS) or key.startswith(".") or "\\" in key:
                raise errors.InvalidArgumentError(f"{key!r} can't name an array in Zarr")
            members.check_storable(NAME, key, spec.dtype)
            self._array(key, spec.shape, spec.dtype)

    def check_groups_above(self, path: str) -> None:
        """Raises if a group around `path` would then hide it, or describe what it replaces."""
        while ".zarr/" in path:
            path = posixpath.dirname(path)
            has = {x for x in DOCUMENTS if self._root.has(posixpath.join(path, x))}
            is_listed = ".zmetadata" in has
            if "zarr.json" in has:
                with self._root.open(posixpath.join(path, "zarr.json")) as source:
                    members.check_chunk("zarr.json", source.size)
                    is_listed = json.loads(source.read(0, source.size)).get("consolidated_metadata")
            if is_listed:
                raise errors.InvalidArgumentError(
                    "it is inside a store whose consolidated metadata would then be untrue. "
                    "Save the whole store, or save this beside it"
                )
            if (".zgroup" if self._version == 3 else "zarr.json") in has:
                raise errors.InvalidArgumentError(
                    f"it is inside a group whose zarr_format is not {self._version}"
                )

    def write(self, key: str, spec: TensorSpec, box: Box, values: Array, advance: Advance) -> None:
        array = self._array(key, spec.shape, spec.dtype)
        for (start, stop), size, chunk in zip(box, spec.shape, array.chunks, strict=True):
            if start % chunk or (stop % chunk and stop != size):
                raise errors.InvalidArgumentError(f"the box {box} is not made of whole chunks")
        for places, block in Member(
            values.shape, values.dtype, values.__getitem__, array.chunks
        ).blocks(()):
            spans = [range(*ends)[place] for ends, place in zip(box, places, strict=True)]
            array[tuple([slice(span.start, span.stop) for span in spans])] = block
            advance(block.nbytes)

    def finish(self, specs: Mapping[str, TensorSpec]) -> None:
        """Writes the metadata. What makes the folder a store comes last."""
        self.describe(specs)
        for key, packed in self._notes.get("texts", {}).items():
            text = unpack(packed)
            self._array(key, text.shape, str)[...] = text.astype(str)
        if "" not in specs:
            # It is not in version 3's standard yet, but xarray looks for it, and HTTP needs it.
            with warnings.catch_warnings(action="ignore", category=zarr.errors.ZarrUserWarning):
                zarr.consolidate_metadata(self._store)
        for key in sorted(self._store.documents, key=lambda key: key in DOCUMENTS[:3]):
            self._store.write(key, self._store.documents[key])

    def _array(self, key: str, shape: tuple[int, ...], dtype: Any) -> Any:
        attributes, axes = self._plain(key), self._notes.get("axes", {}).get(key)
        fill = attributes.pop("_FillValue", None)
        options: dict[str, Any] = {"fill_value": fill}
        if self._version == 2:
            attributes |= {} if axes is None else {_AXES: axes}
        else:
            options["dimension_names"] = axes
            if fill is not None:
                attributes["_FillValue"] = fill if isinstance(fill, int) else _as_text(fill)
        return zarr.create_array(
            self._store,
            name=key or None,
            shape=shape,
            dtype=dtype,
            chunks=tuple(self._notes["chunks"].get(key, [max(1, size) for size in shape])),
            zarr_format=self._version,
            attributes=attributes,
            config={"write_empty_chunks": True},  # and so 0.0 is not taken for -0.0
            **options,
        )

    def _plain(self, key: str) -> dict[str, Any]:
        attributes = unpack_all(self._notes.get("attributes", {}).get(key, {}))
        return {k: x.tolist() if hasattr(x, "tolist") else x for k, x in attributes.items()}


def _as_text(number: float) -> str:
    return base64.b64encode(struct.pack("<d", number)).decode()
