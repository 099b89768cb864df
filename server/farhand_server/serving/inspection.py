"""Looking at a worker from outside: the `Inspect` call, and metrics."""

from __future__ import annotations

import collections
import heapq
import time
from typing import TYPE_CHECKING

from farhand_core.errors import kinds as error_kinds
from farhand_core.net import traffic
from farhand_core.ops.base.shelf import VARIABLE, Item, shelf
from farhand_protos.v1 import insight_pb2
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.execution.session import Session
from farhand_server.recovery.executor import RecoverableExecutor
from farhand_server.serving import census
from farhand_server.serving.holdings import memory_of, size_of
from farhand_server.serving.publishing import outline
from farhand_server.serving.worker import ID_LENGTH, Worker

if TYPE_CHECKING:
    from farhand_core.daemon.metrics import Figure

_MAX_TENSORS = 100
_MAX_SOURCES = 16  # that get a series, or a cluster would have one for each pair of workers


def inspect(worker: Worker, request: insight_pb2.InspectRequest) -> pb.WorkerReport:
    sessions = worker.sessions()
    report = pb.WorkerReport(
        info=worker.describe(),
        bytes_sent=traffic.sent,
        bytes_received=traffic.received,
        bytes_from=traffic.from_peers.copy(),
        errors=worker.incidents.errors.reports(),
        recoveries=worker.incidents.recoveries.reports(),
    )
    if request.holdings:
        worker.holdings.share_out_time()
        report.names.extend(map(outline, shelf.items()))
    for name, session in sessions.items():
        executor = session.executor
        report.sessions.add(
            id=name[:ID_LENGTH],
            client=session.client,
            age_seconds=time.monotonic() - session.opened,
            attached=session.is_attached,
            live_tensors=len(executor.values),
            queued_batches=session.queued_batches,
            owner=session.owner,
            memory_bytes=memory_of(session) if request.holdings else 0,
            cpu_seconds=session.cpu_seconds,
            is_recovering=isinstance(executor, RecoverableExecutor) and executor.is_recovering,
        )
    held = [session.executor.values for session in sessions.values()]
    followed = set(request.ids[:_MAX_TENSORS])
    report.freed.extend(id for id in followed if not any(id in values for values in held))
    if wanted := min(request.tensors, _MAX_TENSORS):
        _list_tensors(report, list(sessions.values()), wanted, followed)
        if not request.holdings:
            report.names.extend(map(outline, heapq.nlargest(wanted, _published(), key=size_of)))
    return report


def _list_tensors(
    report: pb.WorkerReport, sessions: list[Session], wanted: int, followed: set[int]
) -> None:
    """Gives each buffer to its name if it has one, or else to the first session that has it."""
    seen: set[int] = set()
    found: list[tuple[census.Held, int, str, str]] = []
    for item in shelf.items():
        seen.update(tiles := census.of_item(item))
        if item.version == VARIABLE:
            found += [(census.Held(x, x.nbytes, 1), 0, "", item.name) for x in tiles.values()]
    for entry, session in zip(report.sessions, sessions, strict=True):
        tiles = census.buffers(session.executor.values)
        own = [tile for key, tile in tiles.items() if key not in seen]
        seen.update(tiles)
        entry.live_bytes = sum(tile.nbytes for tile in own)
        held = census.tensors(own, session.shapes.by_id)
        found += [(x, id, entry.id, "") for id, x in held.items()]
    found.sort(key=lambda each: -each[0].nbytes)
    for x, id, holder, name in [*found[:wanted], *(y for y in found[wanted:] if y[1] in followed)]:
        report.tensors.add(
            session=holder,
            shared_name=name,
            id=id,
            nbytes=x.nbytes,
            tiles=x.tiles,
            dtype=str(x.largest.dtype),
            shape=x.largest.shape,
            whole_shape=x.whole_shape,
            is_variable=x.largest.is_variable,
            is_view=x.largest.is_view,
        )


def _published() -> list[Item]:
    return [item for item in shelf.items() if item.version != VARIABLE and item.session is None]


def figures(worker: Worker) -> list[Figure]:
    from farhand_core.daemon.metrics import Figure  # which brings in an HTTP server

    info = worker.describe()
    queued = sum(session.queued_batches for session in worker.sessions().values())
    used = {device.name: device.live_bytes for device in info.devices}
    limits = {device.name: device.memory_limit for device in info.devices}
    spilled = {device.name: device.spilled_bytes for device in info.devices}
    peaks = {device.name: device.peak_bytes for device in info.devices}
    # A rate needs a series that was there before the first error.
    errors = dict.fromkeys(error_kinds(), 0) | dict(worker.incidents.error_counts)
    published, recoveries = list(map(size_of, _published())), worker.incidents.recovery_count
    sources = dict(collections.Counter(traffic.from_peers.copy()).most_common(_MAX_SOURCES))
    return [
        Figure("gauge", "farhand_worker_info", "Which task this is.", {info.task: 1}, "task"),
        Figure("counter", "farhand_worker_ops_total", "Ops run.", info.ops_executed),
        Figure("counter", "farhand_worker_errors_total", "Errors that arose.", errors, "kind"),
        Figure("counter", "farhand_worker_sent_bytes_total", "Bytes sent.", traffic.sent),
        Figure("counter", "farhand_worker_received_bytes_total", "Bytes taken.", traffic.received),
        Figure("counter", "farhand_worker_peer_bytes_total", "Sent to workers.", traffic.to_peers),
        Figure("counter", "farhand_worker_source_bytes_total", "From workers.", sources, "source"),
        Figure("counter", "farhand_worker_recoveries_total", "Sessions rebuilt.", recoveries),
        Figure("gauge", "farhand_worker_memory_bytes", "Memory under tensors.", used, "device"),
        Figure("gauge", "farhand_worker_memory_limit_bytes", "Its limit.", limits, "device"),
        Figure("gauge", "farhand_worker_memory_peak_bytes", "The most so far.", peaks, "device"),
        Figure("gauge", "farhand_worker_spilled_bytes", "Tensors on disk.", spilled, "device"),
        Figure("gauge", "farhand_worker_published_bytes", "Published data.", sum(published)),
        Figure("gauge", "farhand_worker_published_names", "Its names.", len(published)),
        Figure("gauge", "farhand_worker_tensors", "Live tensors.", info.live_tensors),
        Figure("gauge", "farhand_worker_sessions", "Open sessions.", info.sessions),
        Figure("gauge", "farhand_worker_queued_batches", "Batches yet to start.", queued),
    ]
