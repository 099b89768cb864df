"""The functions of `farhand.io`."""

from __future__ import annotations

import json
import os
import secrets
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from farhand._array.creation import asarray
from farhand._base.call_sites import stack_level
from farhand._files import jobs
from farhand._runtime import composites
from farhand._runtime.device import Device
from farhand._runtime.placement import place_file
from farhand._runtime.scope import DeviceLike, creation_device, current_scope, resolve
from farhand._tensor.tensor import Tensor
from farhand_core.errors import InvalidArgumentError, InvalidTypeError, OutOfRangeError, translate
from farhand_core.files.roots import split_query
from farhand_core.ops import files as ops
from farhand_core.specs import TensorSpec

_LISTED = 3


def load(
    path: str | os.PathLike[str],
    *,
    device: DeviceLike | None = None,
    keys: Iterable[str] | None = None,
    rows: slice | None = None,
) -> Any:
    """Returns a tensor for a `.npy` file, and a dict of them for `.npz` and `.safetensors`.

    The `index.json` of a sharded model gives the tensors of all its files. It reads only the bytes
    that it needs, and returns once it has them.

    Args:
        device: Which device reads the file, and gets the tensors. By default that is the
            `device` scope, or else the default device.
        keys: The tensors to load. By default, all.
        rows: The part of each tensor's first axis to load.
    """
    path, target = jobs.as_path(path), creation_device(device)
    keys = _as_keys(path, keys)
    if not isinstance(rows, slice | None):
        raise InvalidTypeError(f"load: rows is a slice, not a {type(rows).__name__}")
    with jobs.outside_scopes("load"):
        readers = [(reader, secrets.randbits(62)) for reader in composites.leaves(target)]
        specs, others = _listing(path, keys, *readers[0])
        if others:
            raise InvalidTypeError(
                f"{_left_out(path, others)}. Choose among the other {len(specs)} with keys=, "
                "whose names fh.io.describe gives"
            )
        if not specs:
            return {}
        loads = [job for reader in readers for job in _load_jobs(path, specs, rows, *reader)]
        loaded = [each for part in jobs.run(f"Loading {_shown(path)}", loads) for each in part]
        tensors = [
            composites.join(target, iter(loaded[number :: len(specs)]))._as_array()
            for number in range(len(specs))
        ]
    return tensors[0] if ops.holds_one_tensor(path) else dict(zip(specs, tensors, strict=True))


def describe(path: str | os.PathLike[str], *, device: DeviceLike | None = None) -> Any:
    """Returns what `load` would, with a `TensorSpec` for each tensor. It reads only headers.

    A member that no tensor can hold, such as an array of strings, is left out with a warning.
    """
    path, target = jobs.as_path(path), creation_device(device)
    with jobs.outside_scopes("describe"):
        specs, others = _listing(path, None, composites.leaves(target)[0])
    if others:
        message = f"describe leaves out what is no tensor in {_left_out(path, others)}"
        warnings.warn(message, stacklevel=stack_level())
    return next(iter(specs.values())) if ops.holds_one_tensor(path) else specs


def save(path: str | os.PathLike[str], tensors: Any, *, device: DeviceLike | None = None) -> None:
    """Writes a tensor to a `.npy` file, or a dict of them to `.npz` or `.safetensors`.

    It returns once the file is there. The file appears whole or not at all, in place of any other.

    Args:
        tensors: Tensors, variables or arrays.
        device: Which device writes the file. By default that is the `device` scope, or else where
            the tensors are. Those that are elsewhere are copied there.
    """
    path = jobs.as_path(path)
    if isinstance(tensors, Mapping) == ops.holds_one_tensor(path):
        raise InvalidTypeError(
            f"save: a .npy file takes one tensor, and .npz and .safetensors take a dict of them, "
            f"so {path!r} can't take a {type(tensors).__name__}"
        )
    named = tensors if isinstance(tensors, Mapping) else {"": tensors}
    keys = tuple(map(_checked_key, named))
    asked = current_scope().resolve() if device is None else resolve(device)
    with jobs.outside_scopes("save"):
        held = [x for x in named.values() if isinstance(x, Tensor)]
        writer = asked or place_file((x.device, x._spec.nbytes) for x in held)
        handles = [asarray(value, device=writer).handle for value in named.values()]
        attrs = {"path": path, "keys": keys, "checksums": False}
        nbytes = sum(handle.spec.nbytes for handle in handles)
        jobs.run(f"Saving {_shown(path)}", [jobs.Job(ops.SAVE, writer, handles, attrs, nbytes)])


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


def _listing(
    path: str, keys: tuple[str, ...] | None, device: Device, *ticket: int
) -> tuple[dict[str, TensorSpec], dict[str, str]]:
    """Returns the specs of a file's tensors, and why each of its other members is not one."""
    specs: dict[str, TensorSpec] = {}
    for part in jobs.portions(keys, str) if keys else [keys]:
        found, others = json.loads(jobs.ask(ops.DESCRIBE, device, *ticket, path=path, keys=part))
        specs.update({key: TensorSpec(shape, dtype) for key, (shape, dtype) in found.items()})
    return specs, others


def _load_jobs(
    path: str, specs: Mapping[str, TensorSpec], rows: slice | None, device: Device, ticket: int
) -> Iterator[jobs.Job]:
    portions = list(jobs.loads(specs, str, lambda key: specs[key].nbytes, device))
    for keys in portions:
        stored: list[ops.Stored] = []
        positions: list[int] = []
        nbytes = 0
        for key in keys:
            spec = specs[key]
            shape, count = spec.shape, None
            if rows is not None:
                chosen = _chosen_rows(rows, spec, _shown(path) + (f": {key!r}" if key else ""))
                shape, count = (len(chosen), *shape[1:]), len(chosen)
                positions += (chosen.start, chosen.step)
            stored.append((key, spec.shape, spec.dtype, count, None))
            nbytes += TensorSpec(shape, spec.dtype).nbytes
        attrs = {"path": path, "stored": tuple(stored), "is_last": keys is portions[-1]}
        yield jobs.Job(ops.LOAD, device, positions, attrs, nbytes, ticket)


def _chosen_rows(rows: slice, spec: TensorSpec, name: str) -> range:
    if not spec.ndim:
        raise OutOfRangeError(f"load: {name} is a scalar, which has no rows")
    try:
        return range(spec.shape[0])[rows]
    except (TypeError, ValueError) as error:
        raise translate(error, "load: rows") from None
