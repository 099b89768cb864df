"""Runs one session's instructions, in order."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import operator
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, Protocol

from numpy import asarray, ndarray

from farhand_core.errors import (
    CancelledError,
    InvalidArgumentError,
    LimitExceededError,
    NotFoundError,
)
from farhand_core.limits import MAX_TEMPLATES
from farhand_core.memory.ownership import is_exclusive
from farhand_core.ops.base.cells import Cell
from farhand_core.ops.base.shelf import VARIABLE, of_variables, shelf
from farhand_core.transfer import wire
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.execution.agreement import Agreements, Write
from farhand_server.execution.arrivals import Arrivals
from farhand_server.execution.backlog import Backlog, Postponed
from farhand_server.execution.cursor import Cursor
from farhand_server.execution.damage import Damage, Damaged
from farhand_server.execution.peers import Peers
from farhand_server.execution.readers import Signature
from farhand_server.execution.reads import Reads
from farhand_server.execution.tally import LENGTH, Tally
from farhand_server.execution.templates import Template
from farhand_server.execution.timing import Runners, Timing
from farhand_server.hardware.buffers import Account
from farhand_server.hardware.devices import Device
from farhand_server.hardware.memory import charge_to
from farhand_server.post.desk import Home
from farhand_server.post.office import Post
from farhand_server.transfer.mailbox import Mailbox
from farhand_server.transfer.rendezvous import Upload
from farhand_server.values import (
    Arriving,
    Failed,
    FailedInside,
    arrived,
    detached,
    for_peers,
    unwrap,
)

_FAILURES_PER_REPLY = 256
_WORDS_AHEAD = 20_000
CANCELLED = Failed.because(CancelledError("the op was cancelled before it ran"))


class Host(Protocol):
    """The worker, as an executor sees it."""

    devices: list[Device]
    ops_executed: int

    def describe(self) -> pb.WorkerInfo: ...


class Executor:
    """Holds a session's values. One thread calls `run`; others may call `interrupt` and `stop`.

    A failed op leaves a failure in its results and the rest goes on. Only a batch that can't be
    read raises, which ends the session.

    Attributes:
        start: The number of the batch before its first.
    """

    start = 0

    def __init__(self, host: Host, peers: Peers, send: Callable[[pb.Reply], None]) -> None:
        self.values: dict[int, Any] = {}
        self.rendezvous = Mailbox()
        self.account = Account(self._upcoming)
        self._owner = object()  # of the buffers that this session's transfers may reuse
        self._host = host
        self._peers = peers
        self._send = send
        self.templates: dict[int, Template] = {}
        self._cpu = self._active = host.devices[0]
        self._tally = Tally(self.values, self._cpu.memory)
        self.timing = Timing(self.values, self.rendezvous, [x.memory for x in host.devices])
        adopt = functools.partial(charge_to, self.account)
        self.post = Post(
            Home(peers.session, self._cpu, self._owner, self.rendezvous, peers.dial, send, adopt)
        )
        self._arrivals = Arrivals(
            self.values, self.post, self._cpu.memory, self.timing, self._blame
        )
        self._agreements = Agreements(self, self.post, self._arrivals, self._blame)
        self._reads = Reads(self.finished, self._arrivals, self.rendezvous, self._cpu, send)
        self._is_running = False
        self._is_committed = False  # to the running op, whatever is cancelled
        self._reply = pb.Reply()
        self._damage = Damage(self.values, self._report_damage)
        self._cursor = Cursor([])  # in the batch that is running
        self._queue: collections.deque[pb.Batch] = collections.deque()  # those after it
        self._backlog = Backlog(self)
        self._cancels_ahead = 0  # they have arrived, but the executor has not reached them
        self._is_wary = False  # whether an op may not be able to just run
        self._cancels_lock = threading.Lock()
        self._aborts_ahead: dict[int, pb.Failure] = {}

    def begin(self) -> None:
        """Comes before the first batch, on the thread that runs them."""

    def notice(self, batch: pb.Batch) -> bool:
        """Sees each message. Tells whether to `run` one that has no number."""
        return False

    def expect(self, batch: pb.Batch) -> None:
        """Hears of a batch that has just arrived, and will be run in its turn."""
        for command in batch.commands[:]:
            self.interrupt(command)
        self._queue.append(batch)

    def run(self, batch: pb.Batch) -> None:
        self._is_running = True
        if self._queue and self._queue[0] is batch:
            self._queue.popleft()
        self._run(batch, self._queue)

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
        except KeyError as error:
            raise InvalidArgumentError(f"no template has the id {error}") from None
        except (StopIteration, IndexError, struct.error):
            raise InvalidArgumentError("an instruction is cut short or points nowhere") from None
        if backlog.ops and not later:
            backlog.flush()
        self._settle_tally()
        self._arrivals.store()
        self._reply.executed = backlog.executed(batch)
        self._is_running = False
        self._flush()
        self.account.seconds = time.thread_time()

    def interlude(self) -> None:
        """Comes before each large op, on the thread that runs them."""
        self.account.seconds = time.thread_time()
        self._reads.hurry()

    def finished(self, id: int) -> Any:
        """Returns the array that an id names for good, or else `None`. Any thread may ask."""
        value = self.values.get(id)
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
                fetch, is_busy = command.fetch, self._is_running or bool(self._queue)
                self._reads.expect(fetch.request, fetch, is_busy=is_busy)
            case "export":
                self._reads.expect(command.export.id, command.export, is_busy=True)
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
        self.post.close()
        self.rendezvous.close()

    def shed(self) -> None:
        """After `stop`, frees all that it can without waiting for a kernel that is running.

        What others hold too stays, or that kernel could take it for its own, and overwrite it.
        """
        for id in reversed(list(self.values)):  # so views go before their bases
            with contextlib.suppress(KeyError):
                if is_exclusive(operator.itemgetter(id), self.values):
                    del self.values[id]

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

    def skip(self, write: Write, operands: list[Any], failed: Failed) -> None:
        self.values.update(dict.fromkeys(write.ids, failed))
        if write.ids:
            self._spread_damage(write.template, operands, failed.failure, write.ids[0])

    def run_plainly(self, template: Template, cursor: Cursor) -> None:
        """Runs the op whose words, from its call site on, are next at `cursor`."""
        outer, self._cursor = self._cursor, cursor
        try:
            self._runners()[0](template, cursor.words)
        finally:
            self._cursor = outer

    def release(self, id: int) -> None:
        self.rendezvous.entries.pop(id, None)
        if self.values.pop(id, None) is None:
            self.templates.pop(id, None)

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
                self._exchange(template.name, site, [*operands, *ids])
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
        return (template.runners.get(signature) or template.prepare(operands, signature))(operands)

    def _veto(self, writes: Sequence[Write]) -> Failed | None:
        return CANCELLED if self._cancels_ahead else None

    def _exchange(self, op: str, site: int, operands: list[Any]) -> None:
        if op == "send":
            self._arrivals.send(site, *operands)
        elif op == "receive":
            self._arrivals.receive(site, *operands)
        else:
            writes = [self._read_write() for _ in range(operands[0])]
            self._agreements.run(site, writes, operands[1:], self._veto(writes))
        following = self.templates.get(self._cursor.next_instruction)
        if following is None or not following.is_exchange:  # or they can share a message
            self.post.push()

    def _read_write(self) -> Write:
        template = self.templates[next(self._cursor.words)]
        if template.is_exchange:
            raise InvalidArgumentError(f"workers can't agree on a {template.name}")

        def read(words: Iterator[int]) -> None:
            next(words)
            template.read(words, {})
            for _ in range(template.result_count):
                next(words)

        return Write(template, self._cursor.record(read))

    def note_update(self, new: int, old: int) -> None:
        if type(self._arrivals.value(new)) is Failed and new in self.values:
            self._arrivals.value(old)
            self._damage.replace(new, old)

    def _spread_damage(
        self, template: Template, operands: list[Any], failure: pb.Failure, id: int
    ) -> None:
        """Damages the variables that a failed op was to change, or the view of a damaged tensor."""
        if template.targets:
            self._damage.block([operands[i] for i in template.targets], failure, id)
        elif operands and isinstance(operands[0], Damaged) and template.is_view:
            intact = [operands[0].last_good, *operands[1:]]
            with contextlib.suppress(Exception):  # a view that is at fault itself stays failed
                (view,) = template.plan(intact).run(intact)
                self._damage.keep(id, operands[0].failure, template.device.memory.track(view))

    def _report_damage(self, failure: pb.Failure) -> None:
        self._reply.damage.append(failure)
        if len(self._reply.damage) >= _FAILURES_PER_REPLY:
            self._flush()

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

    def _produce(self, op: str, command: Any, device: Device, make: Callable[[Any], Any]) -> Any:
        """Stores what `make` returns for a command, or the failure that it raises."""
        try:
            self._activate(device)
            value = make(command)
        except Exception as error:
            value = self._failed(error, command.id, op, device, command.site)
        self.values[command.id] = value
        return value

    def _put(self, put: pb.Put) -> Any:
        return self._cpu.memory.track(wire.decode_array(put.tensor))

    def _open(self, command: pb.Open) -> Any:
        source = of_variables() if command.version == VARIABLE else shelf
        value, spec = source.open(command.name, command.version, command.tile), command.tensor
        if (value.dtype.name, list(value.shape)) != (spec.dtype, spec.shape[:]):
            raise NotFoundError(f"{command.name!r} has been replaced by one of another shape")
        return value

    def _allocate(self, allocate: pb.Allocate) -> Any:
        return self._cpu.allocate(wire.decode_spec(allocate.tensor), self._owner)

    def _move(self, move: pb.Move) -> Any:
        source = unwrap(self._arrivals.value(move.source))
        self._cpu.memory.load(source)
        return self._active.copy_in(source)

    def _collective(self, command: pb.Collective) -> None:
        memory = self._cpu.memory
        operands = [for_peers(self._arrivals.value(id), memory) for id in command.sources]
        inputs = dict(zip(command.ranks, operands, strict=True))
        allocate = functools.partial(self._cpu.allocate, owner=self._owner)
        try:
            results = self._peers.collect(command, inputs, self.rendezvous, allocate)
            self._host.ops_executed += 1
            for rank, id in zip(command.ranks, command.ids, strict=True):
                self.values[id] = memory.filled(memory.track(results[rank]))
        except Exception as error:
            cause = arrived(error.failure) if isinstance(error, Failed) else error
            op = pb.CollectivePlan.FromString(command.plan).op
            # With one origin on every worker, the ranks' failures are one piece of news.
            failed = self._blame(cause, command.number, op, command.site)
            self.values.update(dict.fromkeys(command.ids, failed))

    def _failed(self, error: Exception, id: int, op: str, device: Device, site: int) -> Failed:
        """Returns the value for results that met `error`, and reports it unless it is inherited."""
        is_urgent = False
        if isinstance(error, FailedInside):
            is_urgent = True  # the client may have other parts of the call to stop
            op, site, error = error.op, error.site or site, error.error
        failed = Failed.because(error, origin=id, op=op, device=str(device.name), site=site)
        if not isinstance(error, Failed):
            self._reply.failures.append(failed.failure)
        if is_urgent or len(self._reply.failures) >= _FAILURES_PER_REPLY:
            self._flush()
        return failed

    def _blame(self, error: Exception, id: int, op: str, site: int) -> Failed:
        return self._failed(error, id, op, self._cpu, site)

    def _device(self, command: pb.Define | pb.Move) -> Device:
        if command.device >= len(self._host.devices):
            raise InvalidArgumentError(f"this worker has no device number {command.device}")
        return self._host.devices[command.device]

    def _activate(self, device: Device) -> None:
        device.activate()
        self._active = device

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

    def _flush(self) -> None:
        reply, self._reply = self._reply, pb.Reply()
        self._send(reply)
