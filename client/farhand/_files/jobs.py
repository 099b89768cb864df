"""Running file ops on devices, side by side, and waiting for all of them."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from farhand._base import background
from farhand._files import sources
from farhand._files.progress import showing
from farhand._remote.device import RemoteDevice
from farhand._runtime import composites
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.local import LOCAL
from farhand._runtime.scope import Scope, entered
from farhand._runtime.tracing import current_trace
from farhand._tensor.tensor import Tensor
from farhand_core.dtypes import Array
from farhand_core.errors import FarhandError, InvalidTypeError, UnsupportedError
from farhand_core.files import access
from farhand_core.limits import MAX_ATTRIBUTE_BYTES
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.ops.files import LOAD, SAVE, Stored
from farhand_core.specs import TensorSpec

T = TypeVar("T")

_SPEC_BYTES = 256  # over half of what a shape of the highest rank, a dtype and a checksum take


@dataclass(frozen=True)
class Job:
    """One load or save on one device. `operands` are those after the ticket."""

    op: OpDef
    device: Device
    operands: Sequence[Operand]
    attrs: Attrs
    nbytes: int
    ticket: int = field(default_factory=lambda: secrets.randbits(62))


def outside_scopes(caller: str) -> contextlib.AbstractContextManager[None]:
    """Hides a block's ops from device scopes and tapes."""
    if current_trace() is not None:
        raise UnsupportedError(
            f"{caller} can't be part of a traced function. Call it outside, and pass tensors in"
        )
    return entered(Scope(None, None, None))


def as_path(path: str | os.PathLike[str]) -> str:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise InvalidTypeError(f"a path is a string or a Path, not a {type(path).__name__}")
    return text


def as_json(value: Any) -> Array:
    """Returns an operand for what may be too long for an op's attributes."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def first_host(target: Device) -> Device:
    """Returns the device that answers for all of `target` about what is in a file."""
    return composites.leaves(target)[0]._hosts()[0]


def start(op: OpDef, device: Device, operands: Sequence[Operand], attrs: Attrs) -> Any:
    """Starts a file op, with operands that are on `device`."""
    if device._storage() is not device:
        raise UnsupportedError(f"{device} has no files; use an ordinary device, and to_device")
    with access.own_files() if device is LOCAL else contextlib.nullcontext():
        return device._execute(op, list(operands), attrs, False)


def ask(op: OpDef, device: Device, *operands: Operand, **attrs: Any) -> bytes:
    """Runs an op to its end, and returns its result's bytes."""
    return Tensor(start(op, device, operands, attrs)).numpy().tobytes()


def ask_json(op: OpDef, device: Device, question: Any, **attrs: Any) -> Any:
    return json.loads(ask(op, device, device._upload(as_json(question)), **attrs))


def ask_all(
    op: OpDef, asked: Sequence[tuple[Device, Sequence[Operand]]], **attrs: Any
) -> list[bytes]:
    """Like `ask`, on several devices at once. It raises only once all have ended."""
    first, *others = [functools.partial(ask, op, d, *operands, **attrs) for d, operands in asked]
    answers, errors = [], []
    waits: list[Callable[[], bytes]] = [first, *(background.start(each) for each in others)]
    for wait in waits:
        try:
            answers.append(wait())
        except FarhandError as error:
            errors.append(error)
    if errors and answers and isinstance(errors[0], FileNotFoundError):
        errors[0].add_note(
            "Other workers do find it. They all need the same files under their --data-root."
        )
    if errors:
        raise errors[0]
    return answers


def portions(items: Iterable[T], key: Callable[[T], str]) -> Iterator[tuple[T, ...]]:
    """Splits tensors into groups whose keys and shapes fit in the attributes of one op."""
    portion: list[T] = []
    nbytes = 0
    for item in items:
        if nbytes > MAX_ATTRIBUTE_BYTES // 2:
            yield tuple(portion)
            portion, nbytes = [], 0
        portion.append(item)
        nbytes += len(key(item).encode(errors="replace")) + _SPEC_BYTES
    if portion:
        yield tuple(portion)


def loads(
    items: Iterable[T], key: Callable[[T], str], size: Callable[[T], int], device: Device
) -> Iterator[tuple[T, ...]]:
    """Like `portions`, but each also fits the device well, which may spill one to load the next."""
    for portion in portions(items, key):
        start = nbytes = 0
        for index, item in enumerate(portion):
            if nbytes and nbytes + size(item) > device._memory_limit / 4:
                yield portion[start:index]
                start, nbytes = index, 0
            nbytes += size(item)
        yield portion[start:]


def load(
    path: str,
    wanted: Iterable[tuple[str, TensorSpec, Sequence[range], int | None]],
    device: Device,
    ticket: int | None = None,
    *,
    is_last: bool = True,
) -> Job:
    """Returns the job that reads regions, each given after its key and spec, and before a CRC."""
    stored: list[Stored] = []
    positions: list[int] = []
    nbytes = 0
    for key, spec, spans, crc32 in wanted:
        nbytes += math.prod(map(len, spans)) * spec.dtype.itemsize
        region = list(spans)
        while region and region[-1] == range(spec.shape[len(region) - 1]):
            region.pop()
        positions += [number for span in region for number in (span.start, span.step)]
        stored.append((key, spec.shape, spec.dtype, tuple(map(len, region)), crc32))
    attrs = {"path": path, "stored": tuple(stored), "is_last": is_last}
    return Job(LOAD, device, positions, attrs, nbytes, ticket or secrets.randbits(62))


def save(path: str, handles: Mapping[str, TensorHandle], writer: Device, *, checksums: bool) -> Job:
    attrs = {"path": path, "keys": tuple(handles), "checksums": checksums}
    nbytes = sum(handle.spec.nbytes for handle in handles.values())
    return Job(SAVE, writer, list(handles.values()), attrs, nbytes)


def run(label: str, jobs: Sequence[Job]) -> list[list[Tensor]]:
    """Returns each job's results. It raises the first failure only once every job has ended."""
    results: list[tuple[TensorHandle, ...]] = []
    errors: list[FarhandError] = []
    with showing(label, sum(job.nbytes for job in jobs), _meter(jobs)):
        for job in jobs:
            try:
                made = start(job.op, job.device, [job.ticket, *job.operands], job.attrs)
            except FarhandError as error:
                errors.append(error)
                break
            if job.op is LOAD:
                sources.note([job.attrs["path"]], job.device)
            results.append(made if isinstance(made, tuple) else (made,))
        for handles in results:
            try:
                handles[0].wait()
            except FarhandError as error:
                errors.append(error)
    if errors:
        results.clear()  # the traceback would keep the others' tensors alive
        raise errors[0]
    return [list(map(Tensor, handles)) for handles in results]


def _meter(jobs: Sequence[Job]) -> Callable[[], int]:
    """Returns a function that asks the devices how many of the jobs' bytes they have moved."""
    moved: dict[int, int] = {}

    def measure() -> int:
        for device in {job.device for job in jobs}:
            if isinstance(device, RemoteDevice):
                running = device._file_progress()
            else:
                running = access.progress.copy()
            own = [job for job in jobs if job.device == device]
            for position, job in enumerate(own):
                if job.ticket in running:
                    moved[job.ticket] = running[job.ticket]
                    moved.update({done.ticket: done.nbytes for done in own[:position]})
                elif job.ticket in moved:
                    moved[job.ticket] = job.nbytes
        return sum(moved.values())

    return measure
