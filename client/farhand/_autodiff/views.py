"""Keeps a source connected to the tensors that share its memory, where no recorded op does."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from weakref import ref

from farhand._runtime.device import TensorHandle
from farhand._runtime.dispatch import dispatch
from farhand._runtime.recorder import Recorder, recording
from farhand._runtime.scope import current_scope
from farhand._runtime.tracing import current_trace
from farhand._tensor.steps import Step
from farhand._tensor.tensor import Tensor
from farhand_core.ops.views import ASSIGN, WRITABLE, steps


def follow_writes(recorder: Recorder, source: Tensor) -> None:
    """Call this just before `recorder` starts to follow `source`, which may be a view.

    After a write, a view is taken afresh from its root, and no op leads from the old view to the
    root. So just before the write, the recorder is told that the root holds the view's values.
    """
    step = source._step
    if step is None:
        return
    hooks = {key: hook for key, hook in (step.before_write or {}).items() if key() is not None}
    key, is_derived = ref(recorder), recorder._follows(source.handle)
    if not (is_derived and key in hooks):  # or else it is only being watched again
        hooks[key] = functools.partial(_join, key, is_derived)
    step.before_write = hooks


def follow_views(recorder: Recorder, root: Tensor) -> None:
    """Call this once `recorder` follows `root`. It is shown the views that were taken earlier."""
    if not root._view_values:
        return
    if not recorder._is_open:
        recorder._below = current_scope().interpreter
    with recording(recorder, True):
        for step, part in list(root._view_values.items()):
            again = root.handle
            for op, operands, attrs in steps(*step.path()):
                again = recorder._interpret(op, [again, *operands], attrs, step.device, False)
            if part is not None:  # the view keeps its handle, which may be a source too
                recorder._record_call("view", [again, part], [part], lambda g, to: [g[0]] * len(to))
            elif (trace := current_trace()) is None or trace.can_write(root.handle):
                root._view_values[step] = again


def _join(
    key: ref[Recorder], is_derived: bool, step: Step, part: TensorHandle, whole: TensorHandle
) -> None:
    recorder = key()
    path, positions = step.path()
    chain = list(steps(path, positions))
    if not recorder or not recorder._recording or any(op not in WRITABLE for op, _, _ in chain):
        return

    def for_whole(g: TensorHandle) -> TensorHandle:
        # A view that was recorded passes its share on to the root itself.
        return dispatch(ASSIGN, [g, 0, *positions], {"path": path}) if is_derived else g

    def for_part(g: TensorHandle) -> TensorHandle:
        for op, operands, attrs in chain:
            g = dispatch(op, [g, *operands], attrs)
        return g

    def backward(gradients: Sequence[Tensor], wanted: Sequence[int]) -> list[Tensor]:
        return [Tensor((for_whole, for_part)[which](gradients[0].handle)) for which in wanted]

    recorder._record_call("view", [whole, part], [whole], backward)
