"""An executor whose ops may have run before, in another session, and may run again in the next."""

from __future__ import annotations

import contextvars
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from farhand_core.errors import WorkerLostError, from_proto
from farhand_core.files.drafts import last_check
from farhand_core.ops.base.cells import Cell, StatefulOp
from farhand_core.ops.base.registry import OPS, Effects, OpDef
from farhand_core.ops.base.shelf import VARIABLE
from farhand_core.ops.blocks import MAP_BLOCKS
from farhand_core.ops.files import SAVE
from farhand_core.ops.variables import CREATE
from farhand_core.transfer.wire import KIN, topic
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.execution.agreement import Write
from farhand_server.execution.executor import CANCELLED, Executor
from farhand_server.execution.holdings import Host
from farhand_server.execution.peers import Peers
from farhand_server.execution.readers import Signature
from farhand_server.execution.templates import Template
from farhand_server.hardware.devices import Device
from farhand_server.recovery.contents import is_halt
from farhand_server.recovery.history import History
from farhand_server.recovery.journal import Journal, Unrepeatable, is_repeatable
from farhand_server.recovery.replay import Replay
from farhand_server.values import Failed, FailedInside, detached

GONE = "it rests on a shared variable, which was lost with the process that had it"
_PARTIAL = "a function that updates it was stopped halfway, at a point that can't be found again"


class _Interrupted(Failed):
    """Has stopped a function that was running."""


class ReplayingExecutor(Executor):
    """Keeps a journal, follows the journal of its stream, and lets no peer's loss become a value.

    It is *halted* when its session ends. The ops left in its batch then fail without running.
    """

    def __init__(
        self,
        host: Host,
        peers: Peers,
        send: Callable[[pb.Reply], None],
        terms: pb.Replay,
        history: History,
    ) -> None:
        super().__init__(host, peers, send)
        self.history = history
        self._replay = Replay(terms)
        self._journal = Journal(history, terms.outcomes, host.devices, self._tell)
        self._news = threading.Condition()
        self._cancels: dict[int, bool] = {}  # whether each has yet to be reached, by request
        self._halt: Failed | None = None
        self._unrun: set[int] = set()  # the results of the ops that halting has kept from running
        self._excused = 0  # the origin of the latest stall that the client has answered
        self._acknowledged = 0
        self._has_shared = self._is_urgent = self._is_asking = False

    # For any thread

    def interrupt(self, command: pb.Command) -> None:
        """Each of these commands may come more than once."""
        match command.WhichOneof("kind"):
            case "cancel":
                self._cancels.setdefault(command.cancel.request, True)
                self._reconsider()
                self._send(pb.Reply(results=[pb.Result(request=command.cancel.request)]))
            case "prefetch" if self._replay.is_old(command.prefetch.id):
                pass  # the journal has to see those rows before anyone else does
            case "bind":
                self.post.bind(command.bind.number, self._replay.peer(command.bind.peer))
            case _:
                super().interrupt(command)

    def notice(self, batch: pb.Batch) -> bool:
        if not batch.number:
            for command in batch.commands[:]:
                self.interrupt(command)
            if batch.agreed:
                self._replay.agreed = batch.agreed
                self._reconsider()
        if batch.proceed or self._is_asking:
            with self._news:
                self._excused = batch.proceed or self._excused
                self._acknowledged = max(self._acknowledged, batch.acknowledged)
                self._news.notify_all()
        return False

    def finished(self, id: int) -> Any:
        """A client must not see a value before it has what a replay needs to make the same."""
        value, replay = super().finished(id), self._replay
        return None if replay.is_behind or replay.is_careful or self._reply.outcomes else value

    def halt(self, why: WorkerLostError) -> None:
        """Lets the op that is running finish, and no other start."""
        with self._news:
            self._halt = self._halt or Failed.because(why)
            self._news.notify_all()
        self._reconsider()

    def _reconsider(self) -> None:
        """Works out what is to happen to the ops to come."""
        with self._cancels_lock:
            replay = self._replay
            self._cancels_ahead = sum(self._cancels.copy().values())
            self._is_wary = bool(
                self._cancels_ahead or self._halt or self._journal.failures or replay.is_careful
            )
            is_cancelled = self._cancels_ahead and not (replay.is_behind or replay.owes_write)
            refusal = self._halt or (CANCELLED if is_cancelled else None)
            self._peers.suspend(refusal.failure if refusal else None)
            self.post.suspend(refusal.failure if refusal else None)

    # Running

    def _is_owed(self, id: int) -> bool:
        """Tells whether an op that comes up may lead to a write that a peer has made already."""
        if (replay := self._replay).owes_write:
            replay.reached = id % KIN or replay.reached
            if not replay.owes_write:
                self._reconsider()
        return replay.owes_write

    def run_command(self, command: pb.Command) -> None:
        replay, kind = self._replay, command.WhichOneof("kind")
        if kind == "cancel":
            self._cancels[command.cancel.request] = False
            self._reconsider()
        elif kind == "mend" and self._halt:  # what halting has skipped must stay marked
            self._damage.mend(set(command.mend.topics) - {topic(self._halt.failure)})
        elif kind not in ("fetch", "sync", "profile"):
            super().run_command(command)
        elif not replay.is_quiet:
            super().run_command(command)
            self._reply.reached = getattr(command, kind).request
            self._reply.executed = replay.batch - 1
        else:
            self._reads.skip(command.fetch.request)
            if kind == "profile":
                self.timing.obey(command.profile)
            if getattr(command, kind).request == replay.terms.heard.request != 0:
                self._speak_up()

    def _speak_up(self) -> None:
        self._flush()
        self._replay.is_quiet = False
        self._reconsider()

    def _flush(self) -> None:
        if self._replay.is_quiet:
            del self._reply.failures[:], self._reply.damage[:]
        if self._reply.executed == self._replay.batch:
            self._reply.reached = 0
        super()._flush()

    def _define(self, define: pb.Define) -> None:
        super()._define(define)
        template = self.templates[define.id]
        if _shared_name(template):
            self._note_shared()
        is_shared = self._has_shared and _has_state(template)
        template.is_outward = is_shared or _is_file_op(template) or _is(template, MAP_BLOCKS)

    def _open(self, command: pb.Open) -> Any:
        """A version never changes, but a variable's name may be another's by the next replay."""
        if command.version != VARIABLE:
            return super()._open(command)
        self._note_shared()
        if (cell := self._journal.opened(command.id)) is None:
            self._check_may_share(command.id)
            self._journal.note_opened(command.id, cell := super()._open(command))
        return cell

    def _note_shared(self) -> None:
        if not self._has_shared:
            self._has_shared = True
            for template in filter(_has_state, self.templates.values()):
                template.turn_outward()

    def _look_ahead(self, operands: list[Any]) -> None:
        if not self._is_wary:
            super()._look_ahead(operands)

    def _run_warily(
        self, template: Template, operands: list[Any], signature: Signature, ids: Sequence[int]
    ) -> Any:
        id, journal, is_free = ids[0] if ids else 0, self._journal, not self._is_committed
        if id in journal.failures:
            raise Failed(pb.Failure())  # `_failed` has the real one
        if self._halt and is_free:
            self._unrun.update(ids)
            raise Failed(self._halt.failure)
        if template.is_outward and (done := journal.repeat_effect(template, operands, id)):
            return done
        if not self._replay.is_old(id):
            if (
                self._cancels_ahead
                and template.is_cancellable
                and is_free
                and not self._is_owed(id)
            ):
                journal.note(pb.Outcome(id=id, failure=CANCELLED.failure))
                raise Failed(CANCELLED.failure)
            if self._replay.is_careful:
                self._announce(pb.Failure(origin=id, op=template.name))  # in case it is deadly
        run = functools.partial(self._run_kernel, template, operands, signature)
        if not template.is_outward:
            return run()
        if _is(template, MAP_BLOCKS):
            return journal.run_code(id, run, self._host.describe().likeness)
        if _is_file_op(template):
            context = contextvars.copy_context()
            if _may_overwrite(template):
                context.run(last_check.set, self._check_wanted)
            return context.run(journal.run_file_op, template, id, run)
        if _shared_name(template):
            self._check_may_share(id)
        elif not any(map(self.history.key_of, operands)):
            return run()
        try:
            return journal.run_effect(template, operands, id, run)
        except Failed as failed:
            if template.define.function and not any(isinstance(x, Failed) for x in operands):
                raise _Interrupted(failed.failure) from None  # at a variable that is damaged
            raise

    def _check_may_share(self, id: int) -> None:
        terms = self._replay.terms
        if self._replay.is_old(id) or self._replay.batch <= terms.visited_until:
            raise Unrepeatable(GONE)
        if self.history.variables is None:
            task = self._host.describe().task
            raise WorkerLostError(
                f"{terms.home} is not running, and {task} can't stand in for its shared variables",
                task=terms.home,
            )

    def _announce(self, op: pb.Failure) -> None:
        """Waits until the client has heard what is about to happen, or the session is halted."""
        reply, self._is_asking = self._reply, True
        reply.starting.MergeFrom(op)
        self._flush()
        with self._news:
            self._news.wait_for(lambda: self._halt or self._acknowledged >= reply.number)
        self._is_asking = False

    def _check_wanted(self) -> None:
        """A worker that was frozen or cut off must not replace what its successor has saved."""
        self._announce(pb.Failure(op=SAVE.name))
        if self._halt:
            raise from_proto(self._halt.failure.error)

    def check_cancelled(self) -> None:
        if not (self._cancels_ahead or self._aborts_ahead):
            return
        id = self._cursor.last_word
        if self._cancels.get(0) or not (self._replay.is_old(id) or self._is_owed(id)):
            try:
                super().check_cancelled()
            except Failed as failed:
                raise _Interrupted(failed.failure) from None

    def _veto(self, writes: Sequence[Write]) -> Failed | None:
        ids = [id for write in writes for id in write.ids[:1]]
        for id in self._journal.failures.intersection(ids):
            return self._recalled(id)
        if self._halt:
            return self._halt
        is_bound = any(map(self._is_owed, ids)) or any(map(self._replay.is_old, ids))
        return None if is_bound else super()._veto(writes)

    def note_agreed(self, id: int) -> None:
        self._reply.agreed = self.history.agreed = max(self.history.agreed, id % KIN)

    def skip(self, write: Write, operands: list[Any], failed: Failed) -> None:
        if is_halt(failed.failure):
            self._unrun.update(write.ids)
        elif write.ids and not self._journal.recall(write.ids[0]):
            self._journal.note(pb.Outcome(id=write.ids[0], failure=failed.failure))
            if (parked := self._replay.parked) and self._replay.is_old(write.ids[0]):
                # It was made here, and can't be elsewhere. So this part must stay failed.
                self._replay.parked = self.history.parked = parked._replace(image=None)
        super().skip(write, operands, failed)

    # What failed before on its way between workers runs all the same, since others count on that.

    def _exchange(self, template: Template, site: int, operands: list[Any]) -> None:
        if self._replay.agreed and template.name != "agree":
            self._is_owed(operands[-1])
        super()._exchange(template, site, operands)
        if template.name == "receive" and (id := operands[-1]) in self._journal.failures:
            self._arrivals.value(id)
            self.values[id] = self._recalled(id)

    def _collective(self, command: pb.Collective) -> None:
        if self._replay.terms.moved:
            command.plan = self._replay.plan(command.plan)
        self._is_owed(command.number)
        super()._collective(command)
        if command.number in self._journal.failures:
            self.values.update(dict.fromkeys(command.ids, self._recalled(command.number)))

    def _produce(self, op: str, command: Any, device: Device, make: Callable[[Any], Any]) -> Any:
        if command.id not in self._journal.failures:
            return super()._produce(op, command, device, make)
        value = self.values[command.id] = self._recalled(command.id)
        return value

    # Failing

    def beyond_repair(self, id: int, reason: str, **where: Any) -> Failed:
        """Returns the value for one that the stream has had, and that can't be made again."""
        home = self._replay.terms.home
        error = WorkerLostError(f"{home} can't rebuild this after a loss: {reason}", task=home)
        return Failed.because(error, origin=id, is_final=True, **where)

    def _blame(self, error: Exception, id: int, op: str, site: int) -> Failed:
        """What comes from a peer is noted even if it arose elsewhere, since the peer may die."""
        if self._halt:
            error = Failed(self._halt.failure)
        return self._failed(error, id, op, self._cpu, site, is_from_peer=True)

    def _failed(
        self,
        error: Exception,
        id: int,
        op: str,
        device: Device,
        site: int,
        is_from_peer: bool = False,
    ) -> Failed:
        where: dict[str, Any] = {"op": op, "device": str(device.name), "site": site}
        if id in self._journal.failures:
            return self._recalled(id, **where)
        cause = error.error if isinstance(error, FailedInside) else error
        failure = Failed.because(cause).failure
        if is_halt(failure) and not self._is_excused(failure, id):
            assert self._halt
            self._unrun.add(id)
            return Failed(self._halt.failure)
        is_partial = isinstance(error, FailedInside | _Interrupted)
        is_chance = (is_from_peer or is_partial or type(cause) is not Failed) and not (
            is_repeatable(failure) and not isinstance(error, _Interrupted)
        )
        is_old = self._replay.is_old(id)
        if failure.is_final or not (isinstance(cause, Unrepeatable) or (is_chance and is_old)):
            failed = super()._failed(error, id, op, device, site)
        else:
            reason = str(cause) if isinstance(cause, Unrepeatable) else failure.error.message
            failed, is_partial = self.beyond_repair(id, reason, **where), False
            if not is_old:
                self._reply.failures.append(failed.failure)
        if is_chance or (is_partial and self._has_shared):
            self._journal.note(pb.Outcome(id=id, failure=failed.failure, is_partial=is_partial))
        return failed

    def _recalled(self, id: int, **where: Any) -> Failed:
        outcome = self._journal.recall(id)
        assert outcome is not None
        failure = detached(outcome.failure)
        if failure.origin == id and not failure.device:  # the client's verdict on a deadly op
            failure.MergeFrom(pb.Failure(**where))
        if failure.op and failure.origin % KIN == id % KIN and not failure.is_final:
            self._reply.failures.append(failure)
        return Failed(failure)

    def _is_excused(self, loss: pb.Failure, id: int) -> bool:
        """Waits for the client's word on a loss. That is either to take it, or a replacement."""
        if not self._halt:
            self._reply.stalled.MergeFrom(pb.Failure(error=loss.error, origin=id or 1))
            self._flush()
            with self._news:
                self._news.wait_for(lambda: self._halt or self._excused == (id or 1))
        return not self._halt

    def note_update(self, new: int, old: int) -> None:
        """An update that has been made is not undone by losing its result."""
        value = self._arrivals.value(new)
        if not (isinstance(value, Failed) and value.failure.is_final and self._replay.is_old(new)):
            super().note_update(new, old)

    def _spread_damage(
        self, template: Template, operands: list[Any], failure: pb.Failure, id: int
    ) -> None:
        targets = [operands[position] for position in template.changes]
        own = [x for x in targets if type(x) is Cell and not self.history.key_of(x)]
        if failure.is_final and targets and self._replay.is_old(id):
            self._lose(own, Failed(failure))
            return
        super()._spread_damage(template, operands, failure, id)
        if is_halt(failure):
            for cell in own:  # which has missed this update, and must not pass for up to date
                self._damage.block_again(cell, failure)
        elif own and (outcome := self._journal.recall(id)) and outcome.is_partial:
            self._lose(own, self.beyond_repair(id, _PARTIAL))
        elif own and (record := self.history.records.get(id)) and record.outcome:
            self._is_urgent |= record.outcome.is_partial
        elif failure.is_final and template.targets and Cell not in map(type, targets):
            self._damage.reported(failure, id)  # nobody may ever read the variable

    def _lose(self, cells: list[Cell], failed: Failed) -> None:
        for id, value in self.values.items() if cells else ():
            if type(value) is Cell and value in cells:
                self.values[id] = failed

    def _tell(self, outcome: pb.Outcome) -> None:
        self._reply.outcomes.append(outcome)


def _is(template: Template, op: OpDef) -> bool:
    return template.name == op.name and not template.define.function


def _may_overwrite(template: Template) -> bool:
    """A checkpoint's files have new names, and a joint save has one draft whoever publishes it."""
    checksums = template.define.attrs.get("checksums")
    return _is(template, SAVE) and not (checksums and checksums.boolean)


def _is_file_op(template: Template) -> bool:
    op = None if template.define.function else OPS.get(template.name)
    return op is not None and Effects.FILE in op.effects


def _has_state(template: Template) -> bool:
    return bool(template.define.function) or isinstance(OPS.get(template.name), StatefulOp)


def _shared_name(template: Template) -> str:
    name = template.define.attrs.get("shared_name") if template.name == CREATE.name else None
    return name.text if name else ""
