"""The formats of tensor files, by the ending of their names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import IO, NamedTuple

from farhand_core.errors import InvalidArgumentError
from farhand_core.files import npy, safetensors
from farhand_core.files.layouts import Advance, Contents, Outline, Reader
from farhand_core.files.roots import Source, suffix_of

INDEX = ".json"

_PICKLES = (".bin", ".ckpt", ".pkl", ".pt", ".pth")


class Format(NamedTuple):
    """`outline` is for a format that is a header, and then each tensor's bytes in C order."""

    reader: Callable[[Source], Reader]
    write: Callable[[IO[bytes], Mapping[str, Contents], Advance], None]
    outline: Outline | None = None


_FORMATS = {
    ".npy": Format(npy.NpyReader, npy.write_npy, npy.outline),
    ".npz": Format(npy.NpzReader, npy.write_npz),
    ".safetensors": Format(safetensors.SafetensorsReader, safetensors.write, safetensors.outline),
}


def format_of(path: str) -> Format:
    suffix = suffix_of(path)
    if suffix in _FORMATS:
        return _FORMATS[suffix]
    if "?" in path and suffix_of(path.partition("?")[0]) in (*_FORMATS, INDEX):
        why = "a query goes only with a whole HTTP URL, such as a worker's --data-root"
    elif suffix == INDEX:
        why = "the index of a sharded model can be loaded, but not saved"
    elif suffix in _PICKLES:
        why = f"a {suffix} file is usually pickled, and those are never loaded"
    else:
        why = "the ending tells the format"
    raise InvalidArgumentError(f"a file of tensors ends in one of {', '.join(_FORMATS)}: {why}")
