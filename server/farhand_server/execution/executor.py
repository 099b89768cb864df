"""Runs one session's instructions, in order."""

from __future__ import annotations

import collections
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

from numpy import asarray, ndarray

from farhand_core.errors import CancelledError, InvalidArgumentError, LimitExceededError
from farhand_core.limits import MAX_TEMPLATES
from farhand_core.ops.base.cells import Cell
from farhand_core.ops.files import LOAD_ROWS
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.execution.agreement import Agreements, Write
from farhand_server.execution.backlog import Backlog, Postponed
from farhand_server.execution.cursor import Cursor
from farhand_server.execution.forerunner import Forerunner
from farhand_server.execution.holdings import Holdings, Host
from farhand_server.execution.peers import Peers
from farhand_server.execution.prefetches import Prefetches
from farhand_server.execution.readers import Signature
from farhand_server.execution.reads import Reads
from farhand_server.execution.tally import LENGTH, Tally
from farhand_server.execution.templates import Template
from farhand_server.execution.timing import Runners
from farhand_server.transfer.rendezvous import Upload
from farhand_server.values import Arriving, Failed, detached, unwrap

_WORDS_AHEAD = 20_000
CANCELLED = Failed.because(CancelledError("the op was cancelled before it ran"))


class Executor(Holdings):
    """One thread calls `run`; others may call `interrupt` and `stop`.

    A failed op leaves a failure in its results and the rest goes on. Only a batch that can't be
    read raises, which ends the session.

    Attributes:
        start: The number of the batch before its first.
    """

    start = 0

    def __init__(self, host: Host, peers: Peers, send: Callable[[pb.Reply], None]) -> None:
        super().__init__(host, peers, send, self._upcoming)
        self._tally = Tally(self.values, self._cpu.memory)
        self._agreements = Agreements(self, self.post, self._arrivals, self._blame)
        self._forerunner = Forerunner(self.values, self.templates, self._arrivals, self.post)
        self._reads = Reads(self.finished, self._arrivals, self.rendezvous, self._cpu, send)
        self._prefetches = Prefetches(self._cpu.memory, self.account, self._reads.hurry)
        self._is_running = False
        self._is_committed = False  # to the running op, whatever is cancelled
        self._cursor = Cursor([])  # in the batch that is running
        self._queue: collections.deque[pb.Batch] = collections.deque()  # those after it
        self._backlog = Backlog(self)
        self._cancels_ahead = 0  # they have arrived, but the executor has not reached them
        self._is_wary = False  # whether an op may not be able to just run
        self._cancels_lock = threading.Lock()
        self._aborts_ahead: dict[int, pb.Failure] = {}

    @property
    def is_idle(self) -> bool:
        return not (self._is_running or self._queue)

    def begin(self) -> None:
        """Comes before the first batch, on the thread that runs them."""

    def notice(self, batch: pb.Batch) -> bool:
        """Sees each message. Tells whether to `run` one that has no number."""
        return False

    def expect(self, batch: pb.Batch) -> None:
        """Hears of a batch that has just arrived, and will be run in its turn."""
        commands = batch.commands[:]
        self._prefetches.expect(batch, commands)
        for command in commands:
            self.interrupt(command)
        self._queue.append(batch)

    def run(self, batch: pb.Batch) -> None:
        self._is_running = True
        if self._queue and self._queue[0] is batch:
            self._queue.popleft()
        if 0 < 2 * len(batch.commands) < len(batch.code):  # a read may have come with slow ops
            self._reads.hurry()
        self._run(batch, self._queue)
        self._prefetches.finished_batch = batch.number

    def _run(self, batch: pb.Batch, later: Sized) -> None:
        """While there are `later` batches, it may leave some work to be done with theirs."""
        backlog = self._backlog
        self._cursor = cursor = backlog.begin(batch)
        try:
            if backlog.ops:
                backlog.read_on(cursor, batch)
            while width := self._run_in_order(batch):
                cursor.position -= width
                if later and backlog.carries_over(cursor, batch):
                    break
                backlog.open(cursor, batch)
        except Exception as error:
            if flaw := cursor.flaw(error, len(batch.commands)):
                raise InvalidArgumentError(flaw) from error
            raise
        if backlog.ops and not later:
            backlog.flush()
        self._settle_tally()
        self._arrivals.store()
        self._reply.executed = backlog.executed(batch)
        self.account.seconds = time.thread_time()
        self._is_running = False
        self._flush()

    def interlude(self) -> None:
        """Comes before each large op, on the thread that runs them."""
        self.account.seconds = time.thread_time()
        self._reads.hurry()

    def finished(self, id: int) -> Any:
        """Returns the array that an id names for good, or else `None`. Any thread may ask."""
        if (value := self.values.get(id)) is None:
            return self._prefetches.finished(id)
        if isinstance(value, Failed | Arriving | Cell) or id in self._agreements.tentative:
            return None
        return value if value is self.values.get(id) else None  # a verdict may have come between

    def _run_in_order(self, batch: pb.Batch) -> int:
        """Stops at the batch's end, or past an op that opens a backlog, whose width it returns."""
        values, templates = self.values, self.templates
        cursor = self._cursor
        words, offers = cursor.words, self.rendezvous.entries
        run_op, run_command = self._runners()
        try:
            for word in words:
                if word > 0:
                    run_op(templates[word], words)
                elif word < 0:
                    id = -word  # `release`, spelled out for the sake of small ops
                    if offers:
                        offers.pop(id, None)
                    if values.pop(id, None) is None:
                        templates.pop(id, None)
                elif (index := next(words)) < 0:
                    old = next(words)
                    if type(values.get(-index)) is not ndarray:
                        self.note_update(-index, old)
                else:
                    self._settle_tally()
                    timeline = self.timing.timeline
                    run_command(batch.commands[index])
                    if self.timing.timeline is not timeline:
                        run_op, run_command = self._runners()
                    # Someone is waiting for a result, and the rest of the batch may take long.
                    if not cursor.is_at_end and self._reply.results:
                        self._flush()
        except Postponed as postponed:
            return postponed.width
        return 0

    def interrupt(self, command: pb.Command) -> None:
        """Acts on a command that has just arrived, if it is one that can't wait for its turn."""
        match command.WhichOneof("kind"):
            case "fetch":
                fetch = command.fetch
                self._reads.expect(fetch.request, fetch, is_busy=not self.is_idle)
            case "export":
                self._reads.expect(command.export.id, command.export, is_busy=True)
            case "prefetch":
                self._prefetches.begin(command.prefetch)
            case "cancel":
                self._count_cancel(+1)
                self._send(pb.Reply(results=[pb.Result(request=command.cancel.request)]))
            case "abort":
                self._aborts_ahead[command.abort.id] = detached(command.abort.failure)
            case "peer_lost":
                self._peers.lose(command.peer_lost.session, command.peer_lost.failure)
                self.post.lose(command.peer_lost.session, command.peer_lost.failure)
            case "bind":
                self.post.bind(command.bind.number, command.bind.peer)
            case "taken":
                self.post.hear(command.taken)

    def stop(self) -> None:
        """Makes all remaining work fail quickly."""
        self._count_cancel(+1)
        self._prefetches.close()
        self.post.close()
        self.rendezvous.close()

    def close(self) -> None:
        self._damage.mend(None)  # shared variables outlive the session
        self.values.clear()
        self.templates.clear()
        self._queue.clear()
        self.post.close()
        self.rendezvous.close()
        self._peers.close()

    def run_regardless(self, write: Write) -> None:
        self._is_committed = True
        try:
            self._run_op(write.template, iter(write.words))
        finally:
            self._is_committed = False

    def run_plainly(self, template: Template, cursor: Cursor) -> None:
        """Runs the op whose words, from its call site on, are next at `cursor`."""
        outer, self._cursor = self._cursor, cursor
        try:
            self._runners()[0](template, cursor.words)
        finally:
            self._cursor = outer

    def count_ops(self, count: int) -> None:
        self._host.ops_executed += count

    def _settle_tally(self) -> None:
        if self._tally.ids:
            self._host.ops_executed += self._tally.settle()

    def _runners(self) -> Runners:
        """Only a command starts or stops a profile, so an op never has to ask whether one is on."""
        plain = self._run_op, self.run_command
        return plain if self.timing.timeline is None else self.timing.timed(self._cursor, plain)

    def _run_op(self, template: Template, words: Iterator[int]) -> None:
        """This runs for every op, and a call here costs a tenth of a small kernel."""
        site = next(words)
        operands, signature = template.read(words, self.values)
        shortcut, tally = template.shortcuts.get(signature), self._tally
        memory = tally.memory
        if shortcut is None or self._is_wary or memory.spilled or memory.used >= tally.ceiling:
            self._run_in_full(template, site, operands, signature, words)
            return
        try:
            result = shortcut(operands) if template.donates else shortcut(*operands)
        except Exception as error:
            self._fail(template, site, operands, (next(words),), error)
            return
        if type(result) is not ndarray:
            if result is None:
                self._run_in_full(template, site, operands, signature, words)
                return
            result = asarray(result)
        self.values[id := next(words)] = result
        tally.ids.append(id)
        if len(tally.ids) >= LENGTH:
            self._settle_tally()

    def _run_in_full(
        self,
        template: Template,
        site: int,
        operands: list[Any],
        signature: Signature,
        words: Iterator[int],
    ) -> None:
        if self._tally.ids:
            self._settle_tally()
        values, device, count = self.values, template.device, template.result_count
        ids = (next(words),) if count == 1 else [next(words) for _ in range(count)]
        if (run := template.runners.get(signature)) is None:
            if template.is_exchange:
                self._exchange(template, site, [*operands, *ids])
                return
            signature = self._arrivals.complete(operands) or signature
            run = template.runners.get(signature)
        try:
            if device is not self._active:
                self._activate(device)
            if device.memory.spilled:
                device.memory.load_small(operands)
            if self._is_wary or template.is_outward:
                arrays = self._run_warily(template, operands, signature, ids)
            else:
                arrays = (run or template.prepare(operands, signature))(operands)
            self._host.ops_executed += 1
            if count == 1:
                values[ids[0]] = device.memory.track(arrays[0])
            else:
                values.update(zip(ids, map(device.memory.track, arrays), strict=True))
        except Exception as error:
            self._fail(template, site, operands, ids, error)

    def _fail(
        self,
        template: Template,
        site: int,
        operands: list[Any],
        ids: Sequence[int],
        error: Exception,
    ) -> None:
        self._settle_tally()
        failed = self._failed(error, ids[0] if ids else 0, template.name, template.device, site)
        self.values.update(dict.fromkeys(ids, failed))
        if ids:
            self._spread_damage(template, operands, failed.failure, ids[0])

    def _run_warily(
        self, template: Template, operands: list[Any], signature: Signature, ids: Sequence[int]
    ) -> Any:
        if self._cancels_ahead and template.is_cancellable and not self._is_committed:
            unwrap(CANCELLED)
        return self._run_kernel(template, operands, signature)

    def _run_kernel(self, template: Template, operands: list[Any], signature: Signature) -> Any:
        is_load = template.name == LOAD_ROWS.name and not template.define.function
        if is_load and (rows := self._prefetches.take(self._cursor.last_word)) is not None:
            return [rows]
        return (template.runners.get(signature) or template.prepare(operands, signature))(operands)

    def _veto(self, writes: Sequence[Write]) -> Failed | None:
        return CANCELLED if self._cancels_ahead else None

    def _exchange(self, template: Template, site: int, operands: list[Any]) -> None:
        if template.name == "send":
            self._forerunner.send(template, site, operands)
        elif template.name == "receive":
            self._arrivals.receive(site, *operands)
        else:
            writes = [self._read_write() for _ in range(operands[0])]
            self._agreements.run(site, writes, operands[1:], self._veto(writes))
        following = self.templates.get(self._cursor.next_instruction)
        if following is None or not following.is_exchange:  # or they can share a message
            if not (self._is_wary or self._cpu.memory.spilled) and self.timing.timeline is None:
                self._forerunner.run_ahead(self._cursor)
            self.post.push()

    def _read_write(self) -> Write:
        template = self.templates[next(self._cursor.words)]
        if template.is_exchange:
            raise InvalidArgumentError(f"workers can't agree on a {template.name}")
        start = self._cursor.position
        template.pass_over(self._cursor.words, {})
        return Write(template, self._cursor.words_from(start))

    def _is_spent(self, value: Any) -> bool:
        """Tells whether `value` is among the releases that follow the running op."""
        ahead, awaited = self._cursor.releases_ahead(), self._backlog.readers
        return any(self.values.get(id) is value and id not in awaited for id in ahead)

    def _look_ahead(self, operands: list[Any]) -> None:
        if not self._is_committed:
            self._backlog.open_at(operands)

    def _upcoming(self) -> Iterator[Any]:
        """Yields the values that queued work names. A number that looks like an id does no harm."""
        later = (batch.code[:] for batch in self._queue.copy())
        words = itertools.chain(
            self._backlog.upcoming(),
            self._cursor.words_ahead(_WORDS_AHEAD),
            itertools.chain.from_iterable(later),
        )
        ids = filter(self.values.__contains__, itertools.islice(words, _WORDS_AHEAD))
        return map(self.values.get, ids)

    def run_command(self, command: pb.Command) -> None:
        match command.WhichOneof("kind"):
            case "fetch":
                self._reads.fetch(command.fetch, self._reply)
            case "sync":
                self._arrivals.store_all()
                self._reply.results.add(request=command.sync.request, info=self._host.describe())
            case "profile":
                self._arrivals.store_all()
                part = self.timing.obey(command.profile)
                self._reply.results.add(request=command.profile.request, timeline=part)
            case "define":
                self._define(command.define)
            case "put":
                self._produce("asarray", command.put, self._cpu, self._put)
            case "allocate":
                value = self._produce("asarray", command.allocate, self._cpu, self._allocate)
                self.rendezvous.offer(command.allocate.id, Upload(value, self._cpu.memory.filled))
            case "export":
                self._reads.export(command.export)
            case "open":
                self._produce("open", command.open, self._cpu, self._open)
            case "collective":
                self._collective(command.collective)
            case "move":
                self._produce("to_device", command.move, self._device(command.move), self._move)
            case "fail":
                self.values[command.fail.id] = Failed(detached(command.fail.failure))
            case "mend":
                self._damage.mend(set(command.mend.topics))
            case "cancel":
                self._count_cancel(-1)
            case "abort":
                self._aborts_ahead.pop(command.abort.id, None)
            case "peer_lost":
                self._peers.hang_up(command.peer_lost.session)
            case "prefetch":  # its op has had its turn, but may have been cancelled
                self._prefetches.drop(command.prefetch.id)
            case "bind" | "taken":
                pass
            case _:
                raise InvalidArgumentError("a command is of a kind that this worker doesn't know")

    def _define(self, define: pb.Define) -> None:
        if len(self.templates) >= MAX_TEMPLATES:
            raise LimitExceededError(f"a session has at most {MAX_TEMPLATES} templates at once")
        self.templates[define.id] = Template(
            define, self._device(define), self.check_cancelled, self._is_spent, self._look_ahead
        )

    def check_cancelled(self) -> None:
        """Stops a function that is running, if it has been cancelled or aborted."""
        if self._cancels_ahead and not self._is_committed:
            raise Failed.because(CancelledError("the function was cancelled while it ran"))
        # A function is aborted by the id of its last result.
        if self._aborts_ahead and (failure := self._aborts_ahead.get(self._cursor.last_word)):
            raise Failed(failure)

    def _count_cancel(self, change: int) -> None:
        with self._cancels_lock:
            self._cancels_ahead += change
            self._is_wary = self._cancels_ahead > 0
            failure = CANCELLED.failure if self._cancels_ahead else None
            self._peers.suspend(failure)
            self.post.suspend(failure)
