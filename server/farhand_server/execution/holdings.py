"""A session's values, and the failures that take their place."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from farhand_core.errors import InvalidArgumentError, NotFoundError
from farhand_core.memory.ownership import is_exclusive
from farhand_core.ops.base.shelf import VARIABLE, of_variables, shelf
from farhand_core.transfer import wire
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.execution.agreement import Write
from farhand_server.execution.arrivals import Arrivals
from farhand_server.execution.damage import Damage, Damaged
from farhand_server.execution.peers import Peers
from farhand_server.execution.templates import Template
from farhand_server.execution.timing import Timing
from farhand_server.hardware.buffers import Account
from farhand_server.hardware.devices import Device
from farhand_server.hardware.memory import charge_to
from farhand_server.post.desk import Home
from farhand_server.post.office import Post
from farhand_server.transfer.mailbox import Mailbox
from farhand_server.values import Failed, FailedInside, arrived, for_peers, unwrap

_FAILURES_PER_REPLY = 256


class Host(Protocol):
    """The worker, as an executor sees it."""

    devices: list[Device]
    ops_executed: int

    def describe(self) -> pb.WorkerInfo: ...


class Holdings:
    """The part of an executor that knows nothing of batches, or of the order of instructions.

    Args:
        upcoming: Yields the values that queued work names, which are the last to be spilled.
    """

    def __init__(
        self,
        host: Host,
        peers: Peers,
        send: Callable[[pb.Reply], None],
        upcoming: Callable[[], Iterator[Any]],
    ) -> None:
        self.values: dict[int, Any] = {}
        self.rendezvous = Mailbox()
        self.account = Account(upcoming)
        self._owner = object()  # of the buffers that this session's transfers may reuse
        self._host = host
        self._peers = peers
        self._send = send
        self.templates: dict[int, Template] = {}
        self._cpu = self._active = host.devices[0]
        self.timing = Timing(self.values, self.rendezvous, [x.memory for x in host.devices])
        adopt = functools.partial(charge_to, self.account)
        self.post = Post(
            Home(peers.session, self._cpu, self._owner, self.rendezvous, peers.dial, send, adopt)
        )
        self._arrivals = Arrivals(
            self.values, self.post, self._cpu.memory, self.timing, self._blame
        )
        self._reply = pb.Reply()
        self._damage = Damage(self.values, self._report_damage)

    # Values that no op makes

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

    def _device(self, command: pb.Define | pb.Move) -> Device:
        if command.device >= len(self._host.devices):
            raise InvalidArgumentError(f"this worker has no device number {command.device}")
        return self._host.devices[command.device]

    def _activate(self, device: Device) -> None:
        device.activate()
        self._active = device

    # Failing

    def skip(self, write: Write, operands: list[Any], failed: Failed) -> None:
        self.values.update(dict.fromkeys(write.ids, failed))
        if write.ids:
            self._spread_damage(write.template, operands, failed.failure, write.ids[0])

    def note_agreed(self, id: int) -> None:
        """Only a session that may be replayed has a use for it."""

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

    def _flush(self) -> None:
        reply, self._reply = self._reply, pb.Reply()
        self._send(reply)

    # Letting go

    def release(self, id: int) -> None:
        self.rendezvous.entries.pop(id, None)
        if self.values.pop(id, None) is None:
            self.templates.pop(id, None)

    def shed(self) -> None:
        """After `stop`, frees all that it can without waiting for a kernel that is running.

        What others hold too stays, or that kernel could take it for its own, and overwrite it.
        """
        for id in reversed(list(self.values)):  # so views go before their bases
            with contextlib.suppress(KeyError):
                if is_exclusive(operator.itemgetter(id), self.values):
                    del self.values[id]
