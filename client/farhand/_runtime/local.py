"""The device of the calling process, where ops run at once and fail at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farhand._base.call_sites import as_if_at
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand_core.dtypes import Array, as_dtype
from farhand_core.errors import translate
from farhand_core.memory.caches import Cache
from farhand_core.names import LOCAL_TASK
from farhand_core.ops.base.plan import Plan
from farhand_core.ops.base.quiet import quietly
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.specs import SCALAR_SPECS, TensorSpec
from farhand_core.timeline import OP, Stopwatch, node_timer, timing


class LocalHandle(TensorHandle):
    __slots__ = ("array",)

    def __init__(self, array: Array, spec: TensorSpec | None = None) -> None:
        """Takes `array` over: nobody else may write to it."""
        super().__init__(
            LOCAL, spec if spec and spec.known else TensorSpec(array.shape, array.dtype)
        )
        self.array = array


class LocalDevice(Device):
    _defers_views = _runs_slices = True

    def _execute(self, op: OpDef, operands: list[Operand], attrs: Attrs, donate: bool) -> Any:
        watch = Stopwatch(OP, op.name) if timing.observer else None
        specs = [x.spec if isinstance(x, TensorHandle) else SCALAR_SPECS[type(x)] for x in operands]
        key = op, tuple(specs), tuple(attrs.items())
        plan = _plans.get(key) or _plans.add(key, Plan(op, specs, dict(attrs), np))
        values = [x.array if isinstance(x, LocalHandle) else x for x in operands]
        try:
            if watch and op.definition:  # a function's ops are timed in its place
                arrays, watch = quietly(_run_timed, plan, values), None
            else:
                arrays = quietly(plan.run, values, donate and plan.can_overwrite(values))
        except Exception as error:
            raise translate(error, op.name) from error
        handles = tuple(map(LocalHandle, arrays, plan.results))
        if watch:
            watch.stop(handles)
        return handles[0] if plan.single else handles

    def _upload(self, array: Array) -> TensorHandle:
        return LocalHandle(np.array(array, dtype=as_dtype(array.dtype), order="C"))

    def _download(self, handles: Sequence[LocalHandle]) -> Callable[[], list[Array]]:
        return lambda: [handle.array.copy() for handle in handles]

    def _copy_in(self, handle: TensorHandle) -> TensorHandle:
        return LocalHandle(handle.device._download([handle])()[0], handle.spec)

    def _copy_out(self, handle: LocalHandle, target: Device) -> TensorHandle:
        return target._upload(handle.array)

    def _forget(self, op: OpDef) -> None:
        _plans.discard_where(lambda key: key[0].kernel is op.kernel)

    def __reduce__(self) -> str:
        return "LOCAL"


def _run_timed(plan: Plan, values: list[Any]) -> Sequence[Array]:
    node_timer.set(lambda name, site: as_if_at(site, Stopwatch, OP, name).stop)
    return plan.run(values)


_plans: Cache[Plan] = Cache()

LOCAL = LocalDevice(LOCAL_TASK.device())
