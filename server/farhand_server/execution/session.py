"""One client's session on this worker: its queue, its stream and its lease."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Mapping

import numpy as np

from farhand_core.daemon.sparing import refusals, sparing_logger
from farhand_core.errors import (
    FailedPreconditionError,
    FarhandError,
    InternalError,
    LimitExceededError,
    to_proto,
    translate,
)
from farhand_core.limits import MAX_QUEUED_BYTES
from farhand_core.net.stream import Inbox, Outbox
from farhand_core.ops.base import shelf
from farhand_protos.v1 import worker_pb2 as pb
from farhand_protos.v1.sharing_pb2 import Owner
from farhand_server.execution.executor import Executor
from farhand_server.execution.incidents import Incidents
from farhand_server.execution.replies import Replies
from farhand_server.execution.shapes import Shapes
from farhand_server.hardware.memory import Memory, before_large_ops, charge_to

log = sparing_logger("farhand.sessions", burst=200, per_second=10)

_PROMPT_BYTES = 16 << 10  # which a connection with nothing else in flight takes at once


class Session:
    """Outlives any one connection: the lease runs only while no stream is attached.

    Attributes:
        staged: The names under which it has begun to publish.
    """

    def __init__(
        self,
        make_executor: Callable[[Callable[[pb.Reply], None]], Executor],
        keep_alive_secs: float,
        on_end: Callable[[Session, FarhandError | None], object],
        client: str,
        owner: Owner,
        incidents: Incidents,
        memory: Memory,
    ) -> None:
        self.executor = make_executor(self._send)
        self.client = client
        self.owner = owner
        self.opened = time.monotonic()
        self.cpu_seconds = 0.0
        self.staged: set[str] = set()
        self.shapes = Shapes()
        self._incidents = incidents
        self._memory = memory
        self._until_freed = contextlib.ExitStack()
        self._lines: Mapping[int, str] = {}  # of the ops that have failed lately, by site
        self._keep_alive_secs = keep_alive_secs
        self._on_end = on_end
        self._lock = threading.RLock()
        self._inbox = Inbox()
        self._inbox.last = self.executor.start
        self._outbox: Outbox[bytes] = Outbox()
        self._batches: queue.SimpleQueue[tuple[pb.Batch, int] | None] = queue.SimpleQueue()
        self._queued_bytes = 0
        self._stream: Replies | None = None
        self._lease: threading.Timer | None = None
        self._ended = False
        self._farewell = b""
        self._thread = threading.Thread(target=self._execute, name="farhand-executor", daemon=True)
        self._thread.start()

    def __str__(self) -> str:
        return f"session {self.owner.id} of {self.owner.user or 'someone'} ({self.client})"

    @property
    def is_attached(self) -> bool:
        return self._stream is not None

    @property
    def queued_batches(self) -> int:
        return self._batches.qsize()

    def attach(self, stream: Replies) -> None:
        """Has a stream replace any other, starting with the replies that may be lost."""
        with self._lock:
            self._let_go()
            self._stream = stream
            self.executor.account.is_attached = True
            for reply in self._outbox.after(0):
                stream.add(reply)
            stream.hand_over()
            if self._ended:
                self._let_go()

    def detach(self, stream: Replies) -> None:
        with self._lock:
            if stream is self._stream:
                self._let_go()
                self._lease = threading.Timer(self._keep_alive_secs, self._expire)
                self._lease.daemon = True
                self._lease.start()

    def receive(self, batch: pb.Batch, nbytes: int) -> None:
        """Queues a batch, unless it has been seen before. Raises if it breaks the protocol."""
        with self._lock:
            self._outbox.acknowledge(batch.acknowledged)
            if self.executor.notice(batch):
                self._batches.put((batch, 0))
            if self._inbox.accept(batch.number):
                self._queued_bytes += nbytes
                if self._queued_bytes > MAX_QUEUED_BYTES:
                    raise LimitExceededError(f"over {MAX_QUEUED_BYTES} bytes of work are queued")
                self.executor.expect(batch)
                self._batches.put((batch, nbytes))
            elif batch.lines:
                self._lines = batch.lines
                self._incidents.locate(self.client, self._lines)
        if batch.close:
            self.end()

    def end(self, error: FarhandError | None = None) -> None:
        """Drops the queued work and frees the tensors. The client is told `error`, if any."""
        with self._lock:
            if self._ended:
                return
            self._ended = True
            self._until_freed.enter_context(self._memory.in_passing())
            self._farewell = pb.Reply(ended=to_proto(error)).SerializeToString() if error else b""
            self._on_end(self, error)
            self._let_go()
        self.executor.stop()
        self._batches.put(None)

    def reject(self, error: Exception) -> None:
        """Ends the session over a batch that can't be read, or a fault of the worker's own."""
        if self._ended:  # its values may have been taken from under it
            return
        if isinstance(error, FarhandError):
            refusal = translate(error, "malformed batch")
            refusals.warning("ending a session: %r", str(refusal))
        else:
            refusal = InternalError(f"a fault in the worker, whose log has the details: {error!r}")
            log.error("a fault ends %s", self, exc_info=error)
        self._incidents.note_failure(pb.Failure(error=to_proto(refusal)), self.client, {})
        self.end(refusal)

    def _let_go(self) -> None:
        if self._stream:
            if self._farewell:
                self._stream.add(self._farewell)
            self._stream.close()
        if self._lease:
            self._lease.cancel()
        self._stream = self._lease = None
        self.executor.account.is_attached = False

    def _expire(self) -> None:
        with self._lock:
            if self._lease is threading.current_thread():
                log.info("a session's lease of %g s ran out", self._keep_alive_secs)
                self.end()

    def _send(self, reply: pb.Reply) -> None:
        for failure in reply.failures[:]:
            self._incidents.note_failure(failure, self.client, self._lines)
        with self._lock:
            reply.number = self._outbox.last + 1
            self._outbox.add(message := reply.SerializeToString())
            if not (stream := self._stream):
                return
            stream.add(message)
            is_prompt = len(self._outbox) == 1 and len(message) <= _PROMPT_BYTES
        if is_prompt and self.executor.is_idle and threading.current_thread() is self._thread:
            stream.write_now(message)
        else:
            stream.hand_over()

    def _begins(self) -> bool:
        try:
            self.executor.begin()
        except Exception as error:
            self.end(FailedPreconditionError(str(error)))
        return not self._ended

    def _execute(self) -> None:
        charge_to(self.executor.account)
        before_large_ops(self.executor.interlude)
        shelf.work_for(self.owner)
        try:
            if not self._begins():
                return
            with np.errstate(all="ignore"):
                while (work := self._batches.get()) and not self._ended:
                    if shapes := work[0].shapes:
                        self.shapes.note(shapes[:], self.executor.values)
                    self.executor.run(work[0])
                    with self._lock:
                        self._queued_bytes -= work[1]
        except Exception as error:
            self.reject(error)
        finally:
            self.end()  # even a kernel that raises SystemExit must not leave the client waiting
            with self._until_freed:
                self.executor.close()
