"""One op on several workers, each with operands of its own, planned and queued as a mesh's is."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from farhand._base.call_sites import call_site
from farhand._remote.device import RemoteDevice
from farhand._remote.handles import RemoteHandle
from farhand._runtime.device import Device
from farhand._sharding.builder import Builder
from farhand._sharding.crew import Crew
from farhand._sharding.grids import Grid
from farhand._sharding.handles import Forms
from farhand._sharding.planning import planned
from farhand._sharding.programs import Program
from farhand_core.memory.caches import ENTRY_BYTES, Cache
from farhand_core.ops.base.cells import SMALL_BYTES
from farhand_core.ops.base.registry import Attrs, Effects, OpDef
from farhand_core.timeline import ISSUE, Stopwatch, timing
from farhand_core.transfer.wire import SCALAR_WRITERS

_DEVICE, _ID, _SPEC = map(operator.attrgetter, ("device", "id", "spec"))


class Lockstep:
    """All workers get the op or none does, which is what makes it safe to overwrite operands."""

    def __init__(self, owner: Device) -> None:
        self._owner = owner
        self._known: tuple[Sequence[Device], Forms | None, Cache[Program | bool]] = (
            (),
            None,
            Cache(),
        )

    def run(
        self, op: OpDef, operands: Sequence[Any], attrs: Attrs, *, donate: bool, is_update: bool
    ) -> Sequence[RemoteHandle] | None:
        """Returns each worker's result, or `None` if the op has to be issued to each by itself.

        Args:
            operands: Scalars, and at least one list with a handle for each worker.
        """
        if op.effects & ~Effects.RANDOM or op.definition:
            return None
        watch = Stopwatch(ISSUE, op.name) if timing.observer else None
        devices, forms, programs = self._known
        signature: list[Any] = [op, donate, is_update, *attrs.items()]
        given = [call_site(0)]
        for x in operands:
            if type(x) is not list:
                given += SCALAR_WRITERS[type(x)](x)
                signature += type(x), len(given)
                continue
            if {*map(type, x)} != {RemoteHandle}:
                return None
            if not (devices and all(map(operator.is_, map(_DEVICE, x), devices))):
                self._known = _workers(list(map(_DEVICE, x)))  # the first, or one has restarted
                return None
            given += map(_ID, x)
            signature += map(_SPEC, x)
        if forms is None:
            return None
        if (program := programs.get(key := tuple(signature))) is None:
            program = self._plan(forms, op, operands, attrs, donate, is_update)
            programs.add(key, program or False, ENTRY_BYTES + (program.size if program else 0))
        if not isinstance(program, Program):
            return None
        old = operands[0] if program.overwrites else None
        results: Sequence[RemoteHandle] = program.run(self._owner, given, old)
        if watch:
            watch.stop(results)
        return results

    def _plan(
        self,
        forms: Forms,
        op: OpDef,
        operands: Sequence[Any],
        attrs: Attrs,
        donate: bool,
        is_update: bool,
    ) -> Program | None:
        plan, workers = Builder(self._owner, forms, 0, planned), forms.crew.workers
        rows = [
            list(map(plan.adopt, x)) if type(x) is list else [plan.operand(x)] * len(workers)
            for x in operands
        ]
        results = []
        for own in zip(*rows, strict=True):
            new = plan.run(op, *own, **attrs)
            if isinstance(new, tuple) or not new.spec.known:
                return None
            if new.spec.nbytes > SMALL_BYTES and not donate:  # remembered copies may have to go
                return None
            if is_update and new.spec is own[0].spec:
                plan.overwrite(new, own[0], donate=donate)
            results.append(new)
        program = plan.finish(results)
        program.overwrites = donate and all(
            new.spec is old.spec for new, old in zip(results, rows[0], strict=True)
        )
        return program


def _workers(devices: list[Any]) -> tuple[Sequence[Device], Forms | None, Cache[Program | bool]]:
    """Only the CPUs of different workers in one session can share a plan."""
    fits = all(
        type(x) is RemoteDevice and x._cpu is x and x._owner is devices[0]._owner for x in devices
    )
    if not fits or len(set(devices)) < len(devices):
        return devices, None, Cache()
    return devices, Forms(Crew(devices, Grid(None, len(devices)), 0)), Cache()
