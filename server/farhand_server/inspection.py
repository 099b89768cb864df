"""Looking at a worker from outside: the `Inspect` call, and metrics."""

from __future__ import annotations

import heapq
import itertools
import math
import operator
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from farhand_core import traffic
from farhand_core.ops import cells
from farhand_protos.v1 import insight_pb2
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.worker import Worker

if TYPE_CHECKING:
    from farhand_core.metrics import Figure

_MAX_TENSORS = 100
_ID_LENGTH = 8

_shape_and_dtype = operator.attrgetter("shape", "dtype")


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
            sizes, variables = _census(values)
            entry.live_bytes = sum(sizes.values())
            tensors += _largest(values, sizes, variables, wanted, entry.id)
    if wanted:
        tensors += map(_variable, cells.shared_cells())
    report.tensors.extend(heapq.nlargest(wanted, tensors, key=lambda tensor: tensor.nbytes))
    return report


def _census(values: Mapping[int, Any]) -> tuple[dict[int, int], set[int]]:
    """Returns the size under each id, and the ids of the session's own variables.

    Each pass is one call into C, during which the executor can't run. A copy of `values` would do
    harm: while anything else refers to an array, a write to it must copy it first.
    """
    nbytes = map(getattr, values.values(), itertools.repeat("nbytes"), itertools.repeat(0))
    sizes = dict(zip(values, nbytes, strict=True))
    variables = set()
    for id in [id for id, size in sizes.items() if not size]:
        cell = values.get(id)
        if isinstance(cell, cells.Cell) and cell.shared_name is None:
            sizes[id] = _variable(cell).nbytes
            variables.add(id)
    return sizes, variables


def _largest(
    values: Mapping[int, Any], sizes: dict[int, int], variables: set[int], count: int, session: str
) -> Iterator[insight_pb2.TensorReport]:
    for id in heapq.nlargest(count, filter(sizes.get, sizes), key=sizes.__getitem__):
        try:
            shape, dtype = _shape_and_dtype(values[id])
        except KeyError:  # it has just been released
            continue
        yield insight_pb2.TensorReport(
            session=session,
            is_variable=id in variables,
            dtype=str(dtype),
            shape=shape,
            nbytes=sizes[id],
        )


def _variable(cell: cells.Cell) -> insight_pb2.TensorReport:
    return insight_pb2.TensorReport(
        shared_name=cell.shared_name or "",
        is_variable=True,
        dtype=str(cell.dtype),
        shape=cell.shape,
        nbytes=0 if cell.is_deleted else math.prod(cell.shape) * cell.dtype.itemsize,
    )


def figures(worker: Worker) -> list[Figure]:
    from farhand_core.metrics import Figure  # which brings in an HTTP server

    info = worker.describe()
    queued = sum(session.queued_batches for session in worker.sessions().values())
    used = {device.name: device.live_bytes for device in info.devices}
    limits = {device.name: device.memory_limit for device in info.devices}
    errors = worker.incidents.counts()
    return [
        Figure("gauge", "farhand_worker_info", "Which task this is.", {info.task: 1}, "task"),
        Figure("counter", "farhand_worker_ops_total", "Ops run.", info.ops_executed),
        Figure("counter", "farhand_worker_errors_total", "Errors that arose.", errors, "kind"),
        Figure("counter", "farhand_worker_sent_bytes_total", "Bytes sent.", traffic.sent),
        Figure("counter", "farhand_worker_received_bytes_total", "Bytes taken.", traffic.received),
        Figure("gauge", "farhand_worker_memory_bytes", "Memory under tensors.", used, "device"),
        Figure("gauge", "farhand_worker_memory_limit_bytes", "Its limit.", limits, "device"),
        Figure("gauge", "farhand_worker_tensors", "Live tensors.", info.live_tensors),
        Figure("gauge", "farhand_worker_sessions", "Open sessions.", info.sessions),
        Figure("gauge", "farhand_worker_queued_batches", "Batches yet to start.", queued),
    ]
