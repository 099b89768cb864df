"""One scheduled call on one worker: its arguments, and running it to its end."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from farhand._base.trees import is_builtin, map_leaves
from farhand._cluster import steps
from farhand._remote.device import RemoteDevice
from farhand._remote.failures import absorbs_losses
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.dispatch import execute
from farhand._runtime.scope import Scope, entered
from farhand._tensor.fetch import fetch
from farhand._tensor.tensor import Tensor
from farhand._tensor.variable import Variable
from farhand_core.errors import OutOfRangeError, WorkerLostError
from farhand_core.ops.base.cells import StatefulOp
from farhand_core.ops.base.registry import Attrs, OpDef


class PerWorker:
    """An argument that stands for a value of each worker's own. See `Scheduler.per_worker`."""

    def __init__(self, make: Callable[[int], Any]) -> None:
        self._make = make
        self._used: dict[int, int] = {}  # how many of each task's items calls have had


def frozen(arguments: Any) -> Any:
    """Returns arguments that the caller's later writes don't change. Variables stay live."""

    def freeze(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and not isinstance(leaf, Variable):
            return Tensor(leaf.handle)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(freeze, arguments, is_builtin)


class _Apart(entered):
    """A call gives back arrays, so the tapes of other threads needn't hear of its ops."""

    def _begin(self, scope: Scope) -> None:
        super()._begin(scope)
        scope.listeners = None


class Runner:
    """Runs calls on one worker process, one at a time, and holds that worker's own values."""

    def __init__(self, device: RemoteDevice) -> None:
        self.device = device
        self._stateful: list[tuple[StatefulOp, int]] = []  # the call's, with their operand counts
        self._task = device._name.task or 0
        self._drawn: list[PerWorker] = []  # once for each item that this call has taken
        self._own: weakref.WeakKeyDictionary[PerWorker, Any] = weakref.WeakKeyDictionary()
        self._latest: dict[Device, TensorHandle] = {}  # of this call's ops on each device
        self._is_caught_up = True

    @property
    def has_updated(self) -> bool:
        """Tells whether the latest call has issued an update of a variable."""
        return any(op.targets(count) for op, count in self._stateful)

    def run(self, function: Callable[..., Any], arguments: Any) -> Any:
        """Returns the results as arrays, once all of the call has run on every device."""
        absorbs_losses.set(True)
        self._stateful.clear()
        try:
            with self._pinned(None):
                args, kwargs = map_leaves(self._own_value, arguments, is_builtin)
            with steps.step(self.device._owner), self._pinned(self._paced):
                results = function(*args, **kwargs)
            for device, handle in self._latest.items():
                if device is not self.device or not self._is_caught_up:
                    handle.wait()
            return fetch(results)
        except WorkerLostError as error:
            self._take_note(error)
            for leaf in self._drawn if self.device._retired and not self.has_updated else ():
                leaf._used[self._task] -= 1  # nothing has come of it, so the next process gets it
            raise
        finally:
            self._latest.clear()
            self._drawn.clear()
            self._is_caught_up = True

    def _pinned(self, interpreter: Any) -> contextlib.AbstractContextManager[None]:
        return _Apart(Scope(self.device._name, self.device, interpreter))

    def _own_value(self, leaf: Any) -> Any:
        if not isinstance(leaf, PerWorker):
            return leaf
        if leaf not in self._own:
            made, used = leaf._make(self._task), leaf._used.setdefault(self._task, 0)
            is_resumed = used and isinstance(made, Iterator)
            self._own[leaf] = itertools.islice(made, used, None) if is_resumed else made
        if not isinstance(value := self._own[leaf], Iterator):
            return value
        try:
            item = next(value)
        except StopIteration:
            raise OutOfRangeError(f"the per-worker iterator of {self.device} has ended") from None
        except Exception as error:
            del self._own[leaf]  # a generator that has raised is finished, so start a new one
            if not isinstance(error, WorkerLostError):  # it may never get past that item
                leaf._used[self._task] = 0
            raise
        leaf._used[self._task] += 1
        self._drawn.append(leaf)
        return item

    def _paced(
        self, op: OpDef, operands: list[Operand], attrs: Attrs, device: Device | None, donate: bool
    ) -> Any:
        """Holds back an op that needs this worker's results elsewhere, until they are ready.

        A ps runs a session's ops in order. If it were left to wait for them itself, the other
        workers' reads would queue up behind it, and only one worker would compute at a time.
        """
        if device is not self.device and not self._is_caught_up:
            sources = [x.device for x in operands if isinstance(x, TensorHandle)]
            if any(source is self.device for source in sources):
                self._latest[self.device].wait()
                self._is_caught_up = True
        if isinstance(op, StatefulOp):  # a failure is this call's, and must not reach the others
            op = op.awaited
            self._stateful.append((op, len(operands)))
        result = execute(op, operands, attrs, device, donate)
        for handle in result[:1] if isinstance(result, tuple) else [result]:
            self._latest[handle.device] = handle
            self._is_caught_up &= handle.device is not self.device
        return result

    def _take_note(self, loss: WorkerLostError) -> None:
        """Marks the failures that a loss caused as read, so that `sync` won't raise them later."""
        for device in [self.device, *self._latest]:
            if isinstance(device, RemoteDevice):
                device._settle()
        self.device._forget_loss(loss.task or "")
