"""Ops on files, which `farhand.io` and `Checkpoint` issue.

A kernel imports its code when it first runs, so a process that touches no file doesn't pay for it.
A `ticket` is a number of the client's choice, by which it can ask how far the op has got.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from farhand_core import dtypes
from farhand_core.dtypes import DType
from farhand_core.errors import (
    FarhandError,
    InvalidArgumentError,
    InvalidTypeError,
    OutOfRangeError,
)
from farhand_core.files.roots import suffix_of
from farhand_core.ops.base.copying import on_host
from farhand_core.ops.base.labels import Unlabelled
from farhand_core.ops.base.operands import check_integers, check_tensor
from farhand_core.ops.base.registry import Effects, Namespace, OpDef, define
from farhand_core.specs import DONE, Box, TensorSpec

Stored: TypeAlias = tuple[str, tuple[int, ...], DType, tuple[int, ...], int | None]
"""A tensor's key, shape and dtype in a file, how many positions to load along each of its first
axes, and its CRC-32."""

Placed: TypeAlias = tuple[int, tuple[int, ...], Box]
"""The number that `BEGIN_FILE` gave a tensor, its whole shape, and a box of it."""

_BYTES = TensorSpec((None,), dtypes.uint8)


def holds_one_tensor(path: str) -> bool:
    return suffix_of(path) == ".npy"


def _file_op(name: str, infer: Callable[..., Any], kernel: Callable[..., Any]) -> OpDef:
    axes = Unlabelled("a file is read or written as one")
    return define(name=name, infer=infer, axes=axes, kernel=kernel, effects=Effects.FILE)


def _check_texts(*texts: object) -> None:
    for text in texts:
        if not isinstance(text, str):
            raise InvalidTypeError(f"paths and keys are strings, unlike {text!r}")


def _check_ints(*operands: TensorSpec) -> None:
    if any(operand.weak is not int for operand in operands):
        raise InvalidTypeError("a ticket, an attempt or a row number is a Python int")


def _as_tensor(xp: Namespace, data: bytes) -> Any:
    return xp.array(np.frombuffer(data, np.uint8))


def _parsed(text: Any) -> Any:
    return json.loads(on_host(text).tobytes())


def _describe_infer(*ticket: TensorSpec, path: str, keys: tuple[str, ...] | None) -> TensorSpec:
    _check_texts(path, *(keys or ()))
    _check_ints(*ticket)
    return _BYTES


def _describe(
    xp: Namespace, ticket: int | None = None, *, path: str, keys: tuple[str, ...] | None
) -> Any:
    from farhand_core.files import tensors

    specs, others, stamp = tensors.describe(path, keys, ticket)
    listing = {key: (spec.shape, dtypes.name_of(spec.dtype)) for key, spec in specs.items()}
    return _as_tensor(xp, json.dumps([listing, others, stamp]).encode())


DESCRIBE = _file_op("describe_file", _describe_infer, _describe)
"""Gives JSON with the shape and dtype of each tensor in a file, or of those among `keys`, then why
each other member is no tensor, and then the file's stamp. Its operand, if any, is the ticket of a
load that follows."""


def _load_infer(
    ticket: TensorSpec,
    *positions: TensorSpec,
    path: str,
    stored: tuple[Stored, ...],
    is_last: bool = True,
) -> tuple[TensorSpec, ...]:
    _check_texts(path, *(key for key, *_ in stored))
    _check_ints(ticket, *positions)
    if len(positions) != 2 * sum(len(counts) for *_, counts, _ in stored):
        raise InvalidArgumentError("each axis that is loaded in part needs a start and a step")
    results = tuple(
        TensorSpec((*counts, *shape[len(counts) :]), dtype) for _, shape, dtype, counts, _ in stored
    )
    if not all(spec.known for spec in results):
        raise InvalidArgumentError("the shapes of the tensors to load must be known")
    return results


def _load(
    xp: Namespace,
    ticket: int,
    *positions: int,
    path: str,
    stored: tuple[Stored, ...],
    is_last: bool = True,
) -> list[Any]:
    from farhand_core.files import tensors

    numbers = iter(positions)
    wanted = []
    for key, shape, dtype, counts, crc32 in stored:
        region = []
        for axis, count in enumerate(counts):
            start, step = next(numbers), next(numbers)
            region.append(span := range(start, start + count * step, step))
            ends = (start, span[-1]) if span else ()
            if axis >= len(shape) or not all(0 <= end < shape[axis] for end in ends):
                raise OutOfRangeError(f"{path!r}: the shape {shape} has no {span} on axis {axis}")
        wanted.append(tensors.Wanted(key, TensorSpec(shape, dtype), tuple(region), crc32))
    return list(map(xp.asarray, tensors.load(path, wanted, ticket, is_last=is_last)))


LOAD = _file_op("load_file", _load_infer, _load)
"""Its results' sizes are known beforehand, so the memory limit applies before anything is read.
Unless it `is_last`, the file stays open for another load with the same ticket."""


def _load_rows_infer(
    numbers: TensorSpec, *, path: str, key: str, row: tuple[int, ...], dtype: DType, box: Box
) -> TensorSpec:
    _check_texts(path, key)
    check_integers(numbers, "row numbers")
    spans = zip(box, row, strict=True)
    if numbers.ndim != 1 or not all(0 <= start <= stop <= size for (start, stop), size in spans):
        raise InvalidArgumentError(f"needs a vector, and a box within the shape {row}, not {box}")
    return TensorSpec((*numbers.shape, *(stop - start for start, stop in box)), dtype)


def _load_rows(
    xp: Namespace, numbers: Any, *, path: str, key: str, row: Any, dtype: DType, box: Box
) -> Any:
    from farhand_core.files import tensors

    lane = tuple([range(*span) for span in box])
    return xp.asarray(tensors.load_rows(path, key, TensorSpec(row, dtype), on_host(numbers), lane))


LOAD_ROWS = _file_op("load_rows", _load_rows_infer, _load_rows)
"""Reads a `box` of each row that is named. `row` is the shape of a whole one."""


def _survey_infer(
    paths: TensorSpec, *, group: str = "", dropped: tuple[str, ...] = ()
) -> TensorSpec:
    _check_texts(group, *dropped)
    check_tensor(paths)
    return _BYTES


def _survey(name: str, question: str) -> OpDef:
    """Defines an op that takes JSON with paths, and gives JSON with an answer for each."""

    def kernel(xp: Namespace, paths: Any, **attrs: Any) -> Any:
        from farhand_core.files import datasets

        answers = [getattr(datasets, question)(path, **attrs) for path in _parsed(paths)]
        return _as_tensor(xp, json.dumps(answers).encode())

    return _file_op(name, _survey_infer, kernel)


MATCH_FILES = _survey("match_files", "matches")
CATALOG_FILES = _survey("catalog_files", "catalog")
STAMP_FILES = _survey("stamp_files", "stamp")


def _load_tile_infer(
    ticket: TensorSpec, plan: TensorSpec, *, shape: tuple[int, ...], dtype: DType
) -> TensorSpec:
    _check_ints(ticket)
    check_tensor(plan)
    if not (result := TensorSpec(shape, dtype)).known:
        raise InvalidArgumentError("the shape of the tile to load must be known")
    return result


def _load_tile(
    xp: Namespace, ticket: int, plan: Any, *, shape: tuple[int, ...], dtype: DType
) -> Any:
    from farhand_core.files import datasets

    stored_shape, parts = _parsed(plan)
    tile = np.zeros(shape, dtype)
    datasets.fill(tile.reshape(stored_shape), parts, ticket)
    return xp.asarray(tile)


LOAD_TILE = _file_op("load_tile", _load_tile_infer, _load_tile)
"""Puts a tile together from the variables of several files. `plan` is JSON with its shape before
any axis is dropped, and the parts."""


def _save_infer(
    ticket: TensorSpec, *values: TensorSpec, path: str, keys: tuple[str, ...], checksums: bool
) -> TensorSpec:
    _check_texts(path, *keys)
    _check_ints(ticket)
    for value in values:
        check_tensor(value)
    if not len(values) == len(keys) == len(set(keys)):
        raise InvalidArgumentError("each tensor to save needs a key of its own")
    return TensorSpec((len(values) if checksums else 0,), dtypes.int64)


def _save(
    xp: Namespace, ticket: int, *values: Any, path: str, keys: tuple[str, ...], checksums: bool
) -> Any:
    from farhand_core.files import layouts, tensors

    arrays = dict(zip(keys, map(on_host, values), strict=True))
    sums = [layouts.checksum(array) for array in arrays.values() if checksums]
    tensors.save(path, arrays, ticket)
    return xp.asarray(sums, dtypes.int64)


SAVE = _file_op("save_file", _save_infer, _save)
"""With `checksums`, it gives each tensor's CRC-32."""


def _draft_infer(token: TensorSpec, *contents: TensorSpec, path: str) -> TensorSpec:
    _check_texts(path)
    _check_ints(token)
    for each in contents:
        check_tensor(each)
    return _BYTES


def _members(contents: Any) -> tuple[dict[str, TensorSpec], dict[str, list[Box]], Any]:
    members, notes = _parsed(contents)
    specs = {key: TensorSpec(shape, dtype) for key, (shape, dtype, _) in members.items()}
    return specs, {key: boxes for key, (*_, boxes) in members.items()}, notes


def _begin_file(xp: Namespace, token: int, contents: Any, *, path: str) -> Any:
    from farhand_core.files import joint

    specs, _, notes = _members(contents)
    with joint.drafting(path, token, notes) as draft:
        return _as_tensor(xp, json.dumps(draft.begin(specs)).encode())


BEGIN_FILE = _file_op("begin_file", _draft_infer, _begin_file)
"""Begins a file that several workers write. `contents` is JSON with the shape, the dtype and the
boxes of each tensor, and then the file's notes. It gives JSON with a number for each."""


def _write_boxes_infer(
    ticket: TensorSpec, token: TensorSpec, *values: TensorSpec, path: str, boxes: tuple[Placed, ...]
) -> TensorSpec:
    _check_ints(ticket)
    _draft_infer(token, *values, path=path)
    for value, (_, shape, box) in zip(values, boxes, strict=True):
        spans = zip(box, shape, value.shape, strict=True)
        if not all(
            0 <= start <= size - length and stop == start + length
            for (start, stop), size, length in spans
        ):
            raise InvalidArgumentError(f"a {value} is not the box {box} of the shape {shape}")
    return DONE


def _write_boxes(
    xp: Namespace, ticket: int, token: int, *values: Any, path: str, boxes: tuple[Placed, ...]
) -> Any:
    from farhand_core.files import access, joint

    with joint.drafting(path, token) as draft, access.counting(ticket) as advance:
        for array, (place, shape, box) in zip(map(on_host, values), boxes, strict=True):
            draft.write(place, TensorSpec(shape, array.dtype), box, array, advance)
    return xp.zeros(DONE.shape, DONE.dtype)


WRITE_BOXES = _file_op("write_boxes", _write_boxes_infer, _write_boxes)


def _publish_file(xp: Namespace, token: int, contents: Any, *, path: str) -> Any:
    from farhand_core.files import joint

    specs, boxes, notes = _members(contents)
    with joint.drafting(path, token, notes) as draft:
        draft.publish(specs, boxes)
    return _as_tensor(xp, b"")


PUBLISH_FILE = _file_op("publish_file", _draft_infer, _publish_file)


def _discard_infer(token: TensorSpec, *, path: str) -> TensorSpec:
    _draft_infer(token, path=path)
    return DONE


def _discard_file(xp: Namespace, token: int, *, path: str) -> Any:
    from farhand_core.files import joint

    with contextlib.suppress(FarhandError), joint.drafting(path, token) as draft:
        draft.discard()
    return xp.zeros(DONE.shape, DONE.dtype)


DISCARD_FILE = _file_op("discard_file", _discard_infer, _discard_file)
"""It never fails, since it follows a failure that says more."""


def _read_manifest_infer(*, folder: str) -> TensorSpec:
    _check_texts(folder)
    return _BYTES


def _read_manifest(xp: Namespace, *, folder: str) -> Any:
    from farhand_core.files import commits

    return _as_tensor(xp, commits.read(folder))


READ_MANIFEST = _file_op("read_manifest", _read_manifest_infer, _read_manifest)


def _save_step_infer(attempt: TensorSpec, *, folder: str) -> TensorSpec:
    _check_texts(folder)
    _check_ints(attempt)
    return _BYTES


def _begin_save(xp: Namespace, attempt: int, *, folder: str) -> Any:
    from farhand_core.files import commits

    return _as_tensor(xp, commits.begin(folder, attempt))


BEGIN_SAVE = _file_op("begin_checkpoint", _save_step_infer, _begin_save)
"""Claims a folder for an `attempt`, which is 32 bits of the client's choice. Gives the manifest."""


def _commit_infer(attempt: TensorSpec, manifest: TensorSpec, *, folder: str) -> TensorSpec:
    _save_step_infer(attempt, folder=folder)
    check_tensor(manifest)
    return DONE


def _commit_save(xp: Namespace, attempt: int, manifest: Any, *, folder: str) -> Any:
    from farhand_core.files import commits

    commits.commit(folder, attempt, on_host(manifest).tobytes())
    return xp.zeros(DONE.shape, DONE.dtype)


COMMIT_SAVE = _file_op("commit_checkpoint", _commit_infer, _commit_save)


def _abandon_save(xp: Namespace, attempt: int, *, folder: str) -> Any:
    from farhand_core.files import commits

    return _as_tensor(xp, bytes([commits.abandon(folder, attempt)]))


ABANDON_SAVE = _file_op("abandon_checkpoint", _save_step_infer, _abandon_save)
"""Gives one byte, which is 0 if another save has taken the folder over."""
