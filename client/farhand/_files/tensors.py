"""The functions of `farhand.io`."""

from __future__ import annotations

import collections
import importlib
import itertools
import json
import math
import operator
import os
import secrets
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from farhand._array.creation import asarray
from farhand._base.background import on_thread
from farhand._base.call_sites import stack_level
from farhand._files import batches, jobs, joint, sources, turns
from farhand._runtime import composites
from farhand._runtime.device import Device, TensorHandle
from farhand._runtime.examples import check_readable
from farhand._runtime.placement import place_file
from farhand._runtime.scope import DeviceLike, creation_device, current_scope, resolve
from farhand._tensor.tensor import Tensor
from farhand_core.errors import (
    FailedPreconditionError,
    FileError,
    InvalidArgumentError,
    InvalidTypeError,
    OutOfRangeError,
    translate,
)
from farhand_core.files.formats import LIBRARIES, is_zarr
from farhand_core.files.roots import split_query, suffix_of
from farhand_core.net.waits import twin
from farhand_core.ops import files as ops
from farhand_core.specs import Box, TensorSpec

_LISTED = 3


class _Listing(NamedTuple):
    """A file's tensors, why each of its other members is not one, and the version that each saw."""

    specs: dict[str, TensorSpec]
    others: dict[str, str]
    stamps: list[int]


class _Read(NamedTuple):
    """A box of what is loaded of a tensor, and the region of the stored one that it comes from."""

    key: str
    box: Box
    region: tuple[range, ...]


def load(
    path: str | os.PathLike[str],
    *,
    device: DeviceLike | None = None,
    keys: Iterable[str] | None = None,
    rows: Any = None,
) -> Any:
    """Returns a tensor for a `.npy` file or a Zarr array, and a dict of them for other files.

    The `index.json` of a sharded model gives the tensors of all its files. It reads only the bytes
    that it needs, and returns once it has them. On a mesh, each worker reads its own shards.

    Args:
        device: Which device reads the file, and gets the tensors. By default that is the
            `device` scope, or else the default device.
        keys: The tensors to load. By default, all.
        rows: The part of each tensor's first axis to load: a slice, or an array of row numbers.
            With an array the call returns at once, but for the first on a file, and any error
            comes when the result is read. A worker reads those rows while earlier ops still run.
    """
    path, target = jobs.as_path(path), creation_device(device)
    keys = _as_keys(path, keys)
    with jobs.outside_scopes("load"):
        if not isinstance(rows, slice | None):
            return _load_rows(path, keys, batches.as_numbers(rows), target)
        leaves = composites.leaves(target)
        readers = [(host, secrets.randbits(62)) for leaf in leaves for host in leaf._hosts()]
        # Those who make one tensor together must all read the same version.
        witnesses = readers if len(readers) > len(leaves) else readers[:1]
        specs, others, stamps = _listing(path, keys, [(d, [ticket]) for d, ticket in witnesses])
        _check_all_tensors(path, specs, others)
        if not specs:
            return {}
        wholes = _load(path, specs, rows, leaves, iter(readers))
        again = [(reader, ()) for reader, _ in witnesses]
        if len(again) > 1 and any(stamps) and _listing(path, keys, again).stamps != stamps:
            raise FileError(f"{_shown(path)}: it changed while it was being read")
        tensors = [
            composites.join(target, (Tensor(own[key]) for own in wholes))._as_array()
            for key in specs
        ]
    return tensors[0] if _is_one(path, specs) else dict(zip(specs, tensors, strict=True))


def describe(path: str | os.PathLike[str], *, device: DeviceLike | None = None) -> Any:
    """Returns what `load` would, with a `TensorSpec` for each tensor. It reads only headers.

    A member that no tensor can hold, such as an array of strings, is left out with a warning.
    """
    path, target = jobs.as_path(path), creation_device(device)
    with jobs.outside_scopes("describe"):
        specs, others, _ = _listing(path, None, [(jobs.first_host(target), [])])
    if "" in others and is_zarr(path):
        raise InvalidTypeError(_left_out(path, others))
    if others:
        message = f"describe leaves out what is no tensor in {_left_out(path, others)}"
        warnings.warn(message, stacklevel=stack_level())
    return next(iter(specs.values())) if _is_one(path, specs) else specs


def open_dataset(
    path: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    device: DeviceLike | None = None,
    group: str = "",
    concat_dim: str | None = None,
    drop_variables: str | Iterable[str] = (),
    **decoding: Any,
) -> Any:
    """Returns an xarray `Dataset` of tensors, from NetCDF, Zarr or HDF5.

    A variable is read when it is first used, and if it is sliced before that, only the slice is.
    Coordinates, times and strings are NumPy arrays in this process.

    Args:
        path: A file, a pattern such as `"era5/*.nc"`, or a list of those. Several files are joined
            in the order of their coordinates.
        concat_dim: The axis along which to join the files instead, in the order of `path`.
        decoding: Options of `xarray.decode_cf`, such as `decode_times` and `mask_and_scale`.
    """
    is_list = isinstance(path, Iterable) and not isinstance(path, str | bytes)
    listed: Any = path if is_list else [path]
    if not (paths := list(map(jobs.as_path, listed))):
        raise InvalidArgumentError("open_dataset: the list of paths is empty")
    dropped = (drop_variables,) if isinstance(drop_variables, str) else tuple(drop_variables or ())
    group, target = _checked_key(group or "").strip("/"), creation_device(device)
    return _datasets().opened(paths, target, group, dropped, concat_dim, decoding)


def save(
    path: str | os.PathLike[str],
    tensors: Any,
    *,
    device: DeviceLike | None = None,
    zarr_format: int = 3,
) -> None:
    """Writes a tensor to `.npy` or `.zarr`, or a dict of them to any format but `.npy`.

    It returns once the file is there. The file appears whole or not at all, in place of any other.

    Args:
        tensors: Tensors, variables or arrays. For NetCDF and Zarr, also an xarray `Dataset` or
            `DataArray`, with its coordinates and attributes.
        device: Which device writes the file. By default that is the `device` scope, or else where
            the tensors are. Those that are elsewhere are copied there. The workers of a
            mesh each write their own shards, so they need the same storage.
        zarr_format: The version of Zarr to write, 2 or 3.
    """
    path = jobs.as_path(path)
    notes: dict[str, Any] = {}
    if zarr_format not in (2, 3):
        raise InvalidArgumentError(f"save: zarr_format is 2 or 3, not {zarr_format!r}")
    is_labelled = type(tensors).__module__.startswith("xarray.")
    if is_labelled and (is_zarr(path) or LIBRARIES.get(suffix_of(path)) == "netcdf"):
        tensors, notes = _datasets().encoded(tensors)
    if is_zarr(path):
        notes["zarr_format"] = zarr_format
    elif isinstance(tensors, Mapping) == ops.holds_one_tensor(path):
        raise InvalidTypeError(
            f"save: a .npy file takes one tensor, and the other formats take a dict of them, "
            f"so {path!r} can't take a {type(tensors).__name__}"
        )
    named = tensors if isinstance(tensors, Mapping) else {"": tensors}
    named = {_checked_key(key): value for key, value in named.items()}
    asked = current_scope().resolve() if device is None else resolve(device)
    turns.wait(path)
    batches.forget(path)
    sources.release(path)
    with jobs.outside_scopes("save"):
        held = [x for x in named.values() if isinstance(x, Tensor)]
        writer = asked or place_file((x.device, x._spec.nbytes) for x in held)
        handles = {key: asarray(value, device=writer).handle for key, value in named.items()}
        for handle in handles.values():
            check_readable(handle)
        label, first = f"Saving {_shown(path)}", writer._hosts()[0]
        if notes or (first is not writer and handles):
            joint.save(label, path, handles, first, notes)
        else:
            jobs.run(label, [jobs.save(path, handles, first, checksums=False)])


async def save_async(
    path: str | os.PathLike[str],
    tensors: Any,
    *,
    device: DeviceLike | None = None,
    zarr_format: int = 3,
) -> None:
    """Awaits `save`. Saves to one path take effect in the order of their calls."""
    path = jobs.as_path(path)
    await turns.take(path, lambda: save(path, tensors, device=device, zarr_format=zarr_format))


load_async = twin(load, on_thread)
describe_async = twin(describe, on_thread)


def _datasets() -> Any:
    try:
        return importlib.import_module("farhand._files.datasets")
    except ImportError as error:
        raise FailedPreconditionError(f"datasets need xarray: install it ({error})") from None


def _is_one(path: str, specs: Mapping[str, TensorSpec]) -> bool:
    return ops.holds_one_tensor(path) or (is_zarr(path) and "" in specs)


def _as_keys(path: str, keys: Iterable[str] | None) -> tuple[str, ...] | None:
    if keys is None:
        return None
    if ops.holds_one_tensor(path):
        raise InvalidArgumentError(f"load: {path!r} holds one tensor, so it has no keys")
    if isinstance(keys, str):
        raise InvalidTypeError(f"load: keys is a list of names: write [{keys!r}]")
    if not isinstance(keys, Iterable):
        raise InvalidTypeError(f"load: keys is a list of names, not {keys!r}")
    return tuple(dict.fromkeys(map(_checked_key, keys)))


def _checked_key(key: object) -> str:
    if not isinstance(key, str):
        raise InvalidTypeError(f"a tensor's key is a string, unlike {key!r}")
    if "\0" in key:
        raise InvalidArgumentError(f"a tensor's key can't have a NUL in it, as {key!r} does")
    return key


def _shown(path: str) -> str:
    return repr(split_query(path)[0])


def _left_out(path: str, others: Mapping[str, str]) -> str:
    reasons = list(others.values())
    more = f"; and {len(reasons) - _LISTED} more" if len(reasons) > _LISTED else ""
    return f"{_shown(path)}: {'; '.join(reasons[:_LISTED])}{more}"


def _check_all_tensors(
    path: str, specs: Mapping[str, TensorSpec], others: Mapping[str, str]
) -> None:
    if others:
        raise InvalidTypeError(
            f"{_left_out(path, others)}. Choose among the other {len(specs)} with keys=, "
            "whose names fh.io.describe gives"
        )


def _load_rows(path: str, keys: tuple[str, ...] | None, numbers: Any, target: Device) -> Any:
    host = jobs.first_host(target)
    if (specs := batches.remembered(path, keys, host)) is None:
        specs, others, _ = _listing(path, keys, [(host, [])])
        _check_all_tensors(path, specs, others)
        batches.remember(path, keys, host, specs)
    found = {key: batches.load_rows(path, key, x, numbers, target) for key, x in specs.items()}
    return next(iter(found.values())) if _is_one(path, specs) else found


def _listing(
    path: str, keys: tuple[str, ...] | None, asked: Sequence[tuple[Device, Sequence[int]]]
) -> _Listing:
    """Asks each device, with the ticket of its load if one follows."""
    listing = _Listing({}, {}, [])
    for part in jobs.portions(keys, str) if keys else [keys]:
        answers = list(map(json.loads, jobs.ask_all(ops.DESCRIBE, asked, path=path, keys=part)))
        found, others, _ = answers[0]
        for (device, _), (own, _, stamp) in zip(asked, answers, strict=True):
            if own != found:
                raise FileError(
                    f"{_shown(path)}: {asked[0][0]} and {device} find different tensors in it. "
                    "Either it has just changed, or they don't have the same --data-root"
                )
            listing.stamps.append(stamp)
        listing.specs.update({key: TensorSpec(*spec) for key, spec in found.items()})
        listing.others.update(others)
    return listing


def _load(
    path: str,
    specs: Mapping[str, TensorSpec],
    rows: slice | None,
    targets: Sequence[Device],
    readers: Iterator[tuple[Device, int]],
) -> list[dict[str, TensorHandle]]:
    """Returns the tensors on each target. `readers` are their hosts in turn, each with a ticket."""
    loads: list[tuple[int, Sequence[_Read], jobs.Job]] = []
    for number, target in enumerate(targets):
        reads: dict[Device, list[_Read]] = collections.defaultdict(list)
        for key, spec in specs.items():
            spans = list(map(range, spec.shape))
            if rows is not None:
                spans[:1] = [_chosen_rows(rows, spec, _shown(path) + (f": {key!r}" if key else ""))]
            for box, host in target._tiling(TensorSpec(map(len, spans), spec.dtype)):
                region = tuple([span[a:b] for span, (a, b) in zip(spans, box, strict=True)])
                reads[host].append(_Read(key, box, region))
        for host, ticket in itertools.islice(readers, len(target._hosts())):
            loads += [(number, *x) for x in _load_jobs(path, specs, reads[host], host, ticket)]
    results = jobs.run(f"Loading {_shown(path)}", [job for *_, job in loads])
    tiles: list[dict[str, list[Any]]] = [{key: [] for key in specs} for _ in targets]
    for (number, portion, _), tensors in zip(loads, results, strict=True):
        for read, tensor in zip(portion, tensors, strict=True):
            tiles[number][read.key].append((read.box, tensor.handle))
    pairs = zip(targets, tiles, strict=True)
    return [{key: target._from_tiles(own[key]) for key in specs} for target, own in pairs]


def _load_jobs(
    path: str, specs: Mapping[str, TensorSpec], reads: Sequence[_Read], device: Device, ticket: int
) -> Iterator[tuple[Sequence[_Read], jobs.Job]]:
    def size(read: _Read) -> int:
        return math.prod(map(len, read.region)) * specs[read.key].dtype.itemsize

    portions = list(jobs.loads(reads, operator.attrgetter("key"), size, device))
    for portion in portions:
        wanted = [(key, specs[key], region, None) for key, _, region in portion]
        yield portion, jobs.load(path, wanted, device, ticket, is_last=portion is portions[-1])


def _chosen_rows(rows: slice, spec: TensorSpec, name: str) -> range:
    if not spec.ndim:
        raise OutOfRangeError(f"load: {name} is a scalar, which has no rows")
    try:
        return range(spec.shape[0])[rows]
    except (TypeError, ValueError) as error:
        raise translate(error, "load: rows") from None
