"""Looking at a worker from outside: the `Inspect` call, and metrics."""

from __future__ import annotations

import heapq
import operator
import time
from typing import TYPE_CHECKING, Any

from farhand_core.errors import kinds as error_kinds
from farhand_core.net import traffic
from farhand_core.ops.base import cells
from farhand_core.ops.base.shelf import VARIABLE, shelf
from farhand_protos.v1 import insight_pb2
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.serving.holdings import Entry, cell_entry, census, memory_of
from farhand_server.serving.publishing import outline
from farhand_server.serving.worker import ID_LENGTH, Worker

if TYPE_CHECKING:
    from farhand_core.daemon.metrics import Figure

_MAX_TENSORS = 100

_nbytes = operator.itemgetter(0)


def inspect(worker: Worker, request: insight_pb2.InspectRequest) -> pb.WorkerReport:
    wanted = min(request.tensors, _MAX_TENSORS)
    report = pb.WorkerReport(
        info=worker.describe(),
        bytes_sent=traffic.sent,
        bytes_received=traffic.received,
        errors=worker.incidents.latest(),
    )
    if request.holdings:
        worker.holdings.share_out_time()
        report.names.extend(map(outline, shelf.items()))
    tensors: list[insight_pb2.TensorReport] = []
    for name, session in worker.sessions().items():
        values = session.executor.values
        entry = report.sessions.add(
            id=name[:ID_LENGTH],
            client=session.client,
            age_seconds=time.monotonic() - session.opened,
            attached=session.is_attached,
            live_tensors=len(values),
            queued_batches=session.queued_batches,
            owner=session.owner,
            memory_bytes=memory_of(session) if request.holdings else 0,
            cpu_seconds=session.cpu_seconds,
        )
        if wanted:
            held = census(values)
            entry.live_bytes = sum(map(_nbytes, held))
            largest = heapq.nlargest(wanted, held, key=_nbytes)
            tensors += [_describe(each, session=entry.id) for each in largest]
    for item in shelf.items() if wanted else ():
        held = [cell_entry(item.thing)] if item.version == VARIABLE else census(item.thing.tiles)
        tensors += [_describe(each, shared_name=item.name) for each in held]
    report.tensors.extend(heapq.nlargest(wanted, tensors, key=lambda tensor: tensor.nbytes))
    return report


def _describe(entry: Entry, **owner: Any) -> insight_pb2.TensorReport:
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
