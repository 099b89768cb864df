"""The formats of tensor files, by the ending of their names."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple

from farhand_core.errors import FailedPreconditionError, InvalidArgumentError
from farhand_core.files import npy, safetensors
from farhand_core.files.layouts import Advance, Contents, Outline, Reader
from farhand_core.files.roots import Source, suffix_of
from farhand_core.files.skeletons import Notes, Skeleton
from farhand_core.specs import TensorSpec

INDEX = ".json"

LIBRARIES = {
    **dict.fromkeys((".h5", ".hdf5", ".he5"), "hdf5"),
    **dict.fromkeys((".nc", ".nc4", ".cdf"), "netcdf"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".zarr": "zarr",
}
"""The extra that each of the other formats needs."""

READERS: dict[str, Callable[[Source], Reader]] = {
    ".npy": npy.NpyReader,
    ".npz": npy.NpzReader,
    ".safetensors": safetensors.SafetensorsReader,
}

_PICKLES = (".bin", ".ckpt", ".pkl", ".pt", ".pth")
_UNREAD = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".xlsx"), "tables of text are not read; try Parquet"),
    **dict.fromkeys((".grib", ".grib2", ".grb", ".grb2"), "GRIB is not read; try NetCDF"),
    **dict.fromkeys((".hdf", ".h4", ".hdf4"), "HDF4 is not read; h4toh5 converts it"),
    **dict.fromkeys((".gz", ".zip", ".tar", ".bz2", ".zst"), "unpack it first"),
    ".mat": "one of MATLAB's version 7.3 is HDF5, and loads under a name that ends in .h5",
}


class Format(NamedTuple):
    """How a file is written. With either of the last two, workers can write it side by side.

    `outline` is for a format that is a header, and then each tensor's bytes in C order.
    """

    write: Callable[[IO[bytes], Mapping[str, Contents], Advance], None]
    outline: Outline | None = None
    skeleton: Callable[[Mapping[str, TensorSpec]], Skeleton] | None = None


_FORMATS = {
    ".npy": Format(npy.write_npy, npy.outline),
    ".npz": Format(npy.write_npz),
    ".safetensors": Format(safetensors.write, safetensors.outline),
}


def is_zarr(path: str) -> bool:
    """An array or a group inside a store is a store too."""
    suffix = suffix_of(path)
    return suffix == ".zarr" or (".zarr/" in path and suffix not in (*_FORMATS, *LIBRARIES))


def ending(path: str) -> str:
    """Returns the ending that tells a file's format, and raises if it has none."""
    suffix = ".zarr" if is_zarr(path) else suffix_of(path)
    if suffix in _FORMATS or suffix in LIBRARIES:
        return suffix
    if "?" in path and suffix_of(path.partition("?")[0]) in (*_FORMATS, *LIBRARIES, INDEX):
        why = "a query goes only with a whole HTTP URL, such as a worker's --data-root"
    elif suffix == INDEX:
        why = "the index of a sharded model can be loaded, but not saved"
    elif suffix in _PICKLES:
        why = f"a {suffix} file is usually pickled, and those are never loaded"
    else:
        why = _UNREAD.get(suffix, "the ending tells the format")
    known = ", ".join([*_FORMATS, ".h5", ".nc", ".parquet", ".zarr"])
    raise InvalidArgumentError(f"a file of tensors ends in one of {known}: {why}")


def library_of(path: str) -> Any:
    """Returns the module in `foreign` for a format that has one."""
    extra = LIBRARIES[ending(path)]
    try:
        return importlib.import_module(
            f"farhand_core.files.foreign.{'zarrs' if extra == 'zarr' else extra}"
        )
    except ImportError as error:
        raise FailedPreconditionError(
            f"this format needs more packages: install Farhand's extra `{extra}` ({error})"
        ) from None


def format_of(path: str, notes: Notes | None = None) -> Format:
    if (suffix := ending(path)) in _FORMATS:
        return _FORMATS[suffix]
    library = library_of(path)
    if hasattr(library, "write"):
        return Format(library.write)
    if not hasattr(library, "skeleton"):
        raise InvalidArgumentError(f"{library.NAME} is a folder, which one op can't save")

    def skeleton(specs: Mapping[str, TensorSpec]) -> Skeleton:
        made: Skeleton = library.skeleton(specs, notes or {})
        return made

    def write(file: IO[bytes], tensors: Mapping[str, Contents], advance: Advance) -> None:
        skeleton({key: x.spec for key, x in tensors.items()}).write(file, tensors, advance)

    return Format(write, skeleton=skeleton)
