"""Branches and loops inside `vmap`, where the examples may go different ways."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import ref

from farhand._array.data_types import astype
from farhand._array.searching import argmax, where
from farhand._functions.replay import Handles
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.examples import BatchedHandle
from farhand._runtime.recorder import Recorder
from farhand._runtime.tracing import current_trace
from farhand._tensor import views
from farhand._tensor.tensor import Tensor, apply
from farhand_core.dtypes import int8
from farhand_core.errors import InvalidArgumentError, UnsupportedError
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.ops.rows import TAKE_ROWS
from farhand_core.ops.views import ASSIGN


def either(
    predicate: TensorHandle, if_true: Callable[[], Handles], if_false: Callable[[], Handles]
) -> Handles:
    """Runs both branches, and gives each example the results of its own."""
    return _chosen(predicate, _only(predicate, True, if_true), _only(predicate, False, if_false))


def advanced(
    running: TensorHandle, step: Callable[[Handles], Handles], carried: Handles
) -> Handles:
    """Takes one step of a loop, which leaves the examples that have finished as they are.

    Those borrow the values of one that is running, since their own may be past the end of an array.
    """
    assert isinstance(running, BatchedHandle)
    first = argmax(astype(Tensor(running.inner), int8))
    borrowed = [
        apply(TAKE_ROWS, Tensor(x.inner), first).handle if running.batch.owns(x) else x  # type: ignore[attr-defined]
        for x in carried
    ]
    given = _chosen(running, carried, borrowed)
    return _chosen(running, _only(running, True, lambda: step(given)), carried)


def _only(predicate: TensorHandle, wanted: bool, work: Callable[[], Handles]) -> Handles:
    """Runs `work`, and takes back its writes for the examples whose predicate is not `wanted`."""
    with _Masked() as masked:
        results = work()
    for root, before in masked.overwritten():
        new, old = [root._handle], [before]
        (merged,) = _chosen(predicate, new, old) if wanted else _chosen(predicate, old, new)
        views.replace(root, ASSIGN, [merged], {"path": ()})
    return results


def _chosen(predicate: TensorHandle, if_so: Handles, if_not: Handles) -> Handles:
    first, second = ([x.spec for x in each] for each in (if_so, if_not))
    if first != second:
        raise InvalidArgumentError(
            "the examples of vmap go different ways here, so both ways must give the same shapes "
            f"and dtypes, and not {first} and {second}"
        )
    return [
        x if x is y else where(Tensor(predicate), Tensor(x), Tensor(y)).handle
        for x, y in zip(if_so, if_not, strict=True)
    ]


def _has_ended(handle: TensorHandle) -> bool:
    return isinstance(handle, BatchedHandle) and not handle.batch.blocks


class _Masked(Recorder):
    """Refuses updates of variables, and keeps what each tensor held before its first write."""

    def __init__(self) -> None:
        super().__init__()
        self._trace = current_trace()
        self._before: dict[int, tuple[ref[views.Root], TensorHandle]] = {}

    def overwritten(self) -> list[tuple[views.Root, TensorHandle]]:
        """Returns the tensors that were written to and can still be used, with their old values."""
        pairs = [(root(), old) for root, old in list(self._before.values())]
        return [(x, old) for x, old in pairs if x is not None and not _has_ended(x._handle)]

    def _note_overwrite(self, root: Any) -> None:
        earlier = self._before.get(id(root))
        if (earlier is None or earlier[0]() is not root) and current_trace() is self._trace:
            self._before[id(root)] = ref(root), root._handle

    def _interpret(
        self, op: OpDef, operands: list[Operand], attrs: Attrs, device: Device | None, donate: bool
    ) -> Any:
        nodes = [node for body in getattr(op, "bodies", ()) for node in body.nodes]
        if getattr(op, "updates", False) or any(node.has_effects for node in nodes):
            raise UnsupportedError(
                "the examples of vmap go different ways here, so a variable can't be updated. "
                "Return the change, and apply it outside"
            )
        return self._pass_on(op, operands, attrs, device, donate)
