"""Looking at a worker from outside: the `Inspect` call, and metrics."""

from __future__ import annotations

import contextlib
import heapq
import math
import operator
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from farhand_core.errors import kinds as error_kinds
from farhand_core.net import traffic
from farhand_core.ops.base import cells
from farhand_protos.v1 import insight_pb2
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.serving.worker import Worker

if TYPE_CHECKING:
    from farhand_core.daemon.metrics import Figure

_MAX_TENSORS = 100
_ID_LENGTH = 8

_Entry: TypeAlias = tuple[int, tuple[int, ...], Any, type]

_facts = operator.attrgetter("nbytes", "shape", "dtype", "__class__")
_nbytes = operator.itemgetter(0)


def inspect(worker: Worker, request: insight_pb2.InspectRequest) -> pb.WorkerReport:
    wanted = min(request.tensors, _MAX_TENSORS)
    report = pb.WorkerReport(
        info=worker.describe(),
        bytes_sent=traffic.sent,
        bytes_received=traffic.received,
        errors=worker.incidents.latest(),
    )
    tensors: list[insight_pb2.TensorReport] = []
    for name, session in worker.sessions().items():
        values = session.executor.values
        entry = report.sessions.add(
            id=name[:_ID_LENGTH],
            client=session.client,
            age_seconds=time.monotonic() - session.opened,
            attached=session.is_attached,
            live_tensors=len(values),
            queued_batches=session.queued_batches,
        )
        if wanted:
            held = _census(values)
            entry.live_bytes = sum(map(_nbytes, held))
            largest = heapq.nlargest(wanted, held, key=_nbytes)
            tensors += [_describe(each, session=entry.id) for each in largest]
    if wanted or request.names:
        shared = [
            _describe(_cell_entry(c), shared_name=c.shared_name) for c in cells.shared_cells()
        ]
        tensors += shared
        report.names.extend(shared if request.names else ())
    report.tensors.extend(heapq.nlargest(wanted, tensors, key=lambda tensor: tensor.nbytes))
    return report


def _census(values: Mapping[int, Any]) -> list[_Entry]:
    """Describes a session's tensors and its own variables, at one instant.

    The pass is one call into C, during which the executor can't run. A copy of `values` would do
    harm: while anything else refers to an array, a write to it must copy it first.
    """
    while True:
        # Only the garbage collector, by running Python code, can let the executor in.
        with contextlib.suppress(RuntimeError):
            facts = dict(zip(values, map(_facts, values.values()), strict=False))
            break
    entries = [entry for entry in facts.values() if entry[0]]
    for id in [id for id, entry in facts.items() if entry[3] is cells.Cell]:
        if (cell := values.get(id)) is not None and cell.shared_name is None:
            entries.append(_cell_entry(cell))
    return entries


def _cell_entry(cell: cells.Cell) -> _Entry:
    nbytes = 0 if cell.is_deleted else math.prod(cell.shape) * cell.dtype.itemsize
    return nbytes, cell.shape, cell.dtype, cells.Cell


def _describe(entry: _Entry, **owner: Any) -> insight_pb2.TensorReport:
    nbytes, shape, dtype, kind = entry
    return insight_pb2.TensorReport(
        nbytes=nbytes, shape=shape, dtype=str(dtype), is_variable=kind is cells.Cell, **owner
    )


def figures(worker: Worker) -> list[Figure]:
    from farhand_core.daemon.metrics import Figure  # which brings in an HTTP server

    info = worker.describe()
    queued = sum(session.queued_batches for session in worker.sessions().values())
    used = {device.name: device.live_bytes for device in info.devices}
    limits = {device.name: device.memory_limit for device in info.devices}
    spilled = {device.name: device.spilled_bytes for device in info.devices}
    peaks = {device.name: device.peak_bytes for device in info.devices}
    # A rate needs a series that was there before the first error.
    errors = dict.fromkeys(error_kinds(), 0) | worker.incidents.counts()
    return [
        Figure("gauge", "farhand_worker_info", "Which task this is.", {info.task: 1}, "task"),
        Figure("counter", "farhand_worker_ops_total", "Ops run.", info.ops_executed),
        Figure("counter", "farhand_worker_errors_total", "Errors that arose.", errors, "kind"),
        Figure("counter", "farhand_worker_sent_bytes_total", "Bytes sent.", traffic.sent),
        Figure("counter", "farhand_worker_received_bytes_total", "Bytes taken.", traffic.received),
        Figure("gauge", "farhand_worker_memory_bytes", "Memory under tensors.", used, "device"),
        Figure("gauge", "farhand_worker_memory_limit_bytes", "Its limit.", limits, "device"),
        Figure("gauge", "farhand_worker_memory_peak_bytes", "The most so far.", peaks, "device"),
        Figure("gauge", "farhand_worker_spilled_bytes", "Tensors on disk.", spilled, "device"),
        Figure("gauge", "farhand_worker_tensors", "Live tensors.", info.live_tensors),
        Figure("gauge", "farhand_worker_sessions", "Open sessions.", info.sessions),
        Figure("gauge", "farhand_worker_queued_batches", "Batches yet to start.", queued),
    ]
