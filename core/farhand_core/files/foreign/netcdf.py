"""NetCDF-4, through h5netcdf."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

import h5netcdf
import h5py
import numpy as np

from farhand_core.errors import InvalidArgumentError, NotFoundError
from farhand_core.files.foreign import hdf5, members
from farhand_core.files.foreign.classic import ClassicReader
from farhand_core.files.foreign.members import Library, Member, Site, Slices
from farhand_core.files.packing import unpack, unpack_all
from farhand_core.files.roots import SourceFile
from farhand_core.files.skeletons import Notes, Skeleton, SparseFile
from farhand_core.specs import TensorSpec

NAME = "NetCDF"

_LACKS = "float16", "complex64", "complex128"


class NetcdfReader(Library):
    def __init__(self, file: Any) -> None:
        self._groups = dict(_groups(file, ""))
        self._variables = {
            posixpath.join(path, name): variable
            for path, group in self._groups.items()
            for name, variable in group.variables.items()
        }

    def keys(self) -> list[str]:
        return list(self._variables)

    def member(self, key: str) -> Member:
        variable = self._variables[key]
        dataset = variable._h5ds
        read = hdf5.slicer(key, dataset)
        shape = variable.shape
        # h5py is quicker, but only h5netcdf decodes strings and pads to an unlimited axis.
        is_plain = shape == dataset.shape and dataset.dtype.kind != "O"

        def get(at: Slices) -> Any:
            ends = zip(at, dataset.shape, strict=True)
            read(tuple([slice(x.start, min(x.stop, size), x.step) for x, size in ends]))  # a check
            return variable[at]

        return Member(
            shape,
            dataset.dtype,
            read if is_plain else get,
            dataset.chunks,
            lambda: (variable.dimensions, _attributes(variable)),
        )

    def attributes(self, group: str) -> dict[str, Any]:
        if group not in self._groups:
            raise NotFoundError(f"it has no group {group!r}")
        return _attributes(self._groups[group])


def read(site: Site, files: contextlib.ExitStack) -> Library:
    source = files.enter_context(site.open())
    if source.size >= 3 and source.read(0, 3) == b"CDF":
        return ClassicReader(source)
    # h5netcdf follows every link as it opens a file.
    with contextlib.ExitStack() as probe:
        links = hdf5.Hdf5Reader(site, probe, source)
        links.keys()
    if not links.is_self_contained:
        raise InvalidArgumentError(
            "it refers to other files, by links, external storage or virtual datasets. NetCDF has "
            "none of those: fh.io.load reads the rest under a name that ends in .h5"
        )
    options = {"phony_dims": "sort", "decode_vlen_strings": True, "rdcc_nbytes": 0}
    return NetcdfReader(files.enter_context(h5netcdf.File(SourceFile(source), "r", **options)))


def skeleton(specs: Mapping[str, TensorSpec], notes: Notes) -> Skeleton:
    texts = {key: unpack(text) for key, text in notes.get("texts", {}).items()}
    members.check_keys([*specs, *texts])
    sparse, offsets = SparseFile(), {}
    with h5netcdf.File(sparse, "w") as file:
        file.attrs.update(unpack_all(notes.get("attributes", {}).get("", {})))
        for key, x in {**specs, **texts}.items():
            members.check_storable(NAME, key, x.dtype, _LACKS)
            unnamed = [f"{key.replace('/', '_')}_{axis}" for axis in range(x.ndim)]
            axes = notes.get("axes", {}).get(key, unnamed)
            for name, size in zip(axes, x.shape, strict=True):
                if name not in file.dimensions:
                    file.dimensions[name] = size
            attributes = unpack_all(notes.get("attributes", {}).get(key, {}))
            if key in texts:
                values = x.astype(str).astype(object)
                variable = file.create_variable(key, axes, h5py.string_dtype(), data=values)
            else:
                dtype = np.dtype("int8") if x.dtype == bool else x.dtype
                attributes |= {"dtype": "bool"} if x.dtype == bool else {}  # as xarray has it
                fill = attributes.pop("_FillValue", None)
                variable = file.create_variable(key, axes, dtype, fillvalue=fill, fill_time="never")
                offsets[key] = hdf5.placed(variable._h5ds)
            variable.attrs.update(attributes)
    return sparse.skeleton(offsets, specs)


def _groups(group: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, group
    for name, child in group.groups.items():
        yield from _groups(child, posixpath.join(path, name))


def _attributes(owner: Any) -> dict[str, Any]:
    def decoded(name: str, value: Any) -> Any:
        is_text = isinstance(value, bytes) and name not in ("_FillValue", "missing_value")
        return value.decode(errors="replace") if is_text else value

    return {name: decoded(name, value) for name, value in owner.attrs.items()}
