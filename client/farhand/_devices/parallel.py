"""`ParallelDevice`: many devices driven as one. It is a custom device, and a composite.

Ops on workers go through a mesh's plans. The hooks serve what those can't: components that are
local, custom or nested, plain operands, variables and collectives.
"""

from __future__ import annotations

import contextvars
import functools
import operator
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, Self

from farhand._array.creation import asarray, full
from farhand._array.elementwise import add
from farhand._devices.custom import CustomDevice, CustomHandle
from farhand._runtime import composites, scope
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.dispatch import dispatch
from farhand._runtime.recorder import Backward, record_call
from farhand._runtime.scope import Block, Scope, find_device
from farhand._sharding.lockstep import Lockstep
from farhand._tensor.operation import Operation
from farhand._tensor.tensor import Tensor
from farhand_core.dtypes import int32, int64
from farhand_core.errors import InvalidArgumentError, InvalidTypeError, UnsupportedError
from farhand_core.memory.ownership import is_exclusive
from farhand_core.ops.base.registry import Attrs, OpDef, lookup
from farhand_core.ops.collectives import CollectiveOp, GroupOp
from farhand_core.ops.identities import STOP_GRADIENT
from farhand_core.specs import TensorSpec

_HANDLE = operator.attrgetter("handle")


class _Components(CustomHandle):
    """One value for each component device. They share a dtype, and their shapes may differ."""

    def __init__(self, device: ParallelDevice, handles: Iterable[TensorHandle]) -> None:
        self._handles = list(handles)
        dtypes = {handle.dtype for handle in self._handles}
        if len(dtypes) > 1:
            listed = ", ".join(handle.dtype.name for handle in self._handles)
            raise InvalidTypeError(f"the components of a tensor need one dtype, not {listed}")
        super().__init__(device, *dtypes)

    def _tensors(self) -> list[Tensor]:
        return [Tensor(handle) for handle in self._handles]

    def _member_specs(self) -> list[TensorSpec]:
        return [handle.spec for handle in self._handles]

    def _is_sole_holder(self) -> bool:
        getters = map(operator.itemgetter, range(len(self._handles)))
        return all(is_exclusive(get, self._handles) for get in getters)

    def compute_shape(self) -> Sequence[int | None] | None:
        shapes = {handle.spec.shape for handle in self._handles}
        if None in shapes or len(set(map(len, shapes))) > 1:
            return None
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]

    def summarize(self) -> str:
        return "{" + ",\n ".join(f"{tensor.device}: {tensor}" for tensor in self._tensors()) + "}"

    def _wait(self) -> None:
        for handle in self._handles:
            handle.wait()


class _Ids(_Components):
    """The components' numbers. They are made at each use, so a trace's outlive any worker."""

    def __init__(self, device: ParallelDevice) -> None:
        CustomHandle.__init__(self, device, int32)
        self._devices = device.components

    @property
    def _handles(self) -> list[TensorHandle]:  # type: ignore[override]
        ids = (full((), i, dtype=int32, device=d).handle for i, d in enumerate(self._devices))
        return contextvars.Context().run(lambda: list(ids))  # outside every scope and trace

    def compute_shape(self) -> Sequence[int]:
        return ()


class _Dealt(CustomHandle):
    """An operand that is another Python int on each component, so that nothing is uploaded."""

    def __init__(self, device: ParallelDevice, numbers: Iterator[int]) -> None:
        super().__init__(device, int64)
        dealt = (inner._deal(numbers) for inner in device.components)
        self._shares = [Tensor(x) if isinstance(x, TensorHandle) else x for x in dealt]

    def compute_shape(self) -> Sequence[int]:
        return ()


class ParallelDevice(CustomDevice, Block):
    """Runs each op once on every component device, each with its own share of the operands.

    Use it as a `with` block, or wherever a device is named. Plain tensors and scalars go to every
    component, and their gradients are summed. A `Variable` made here has a separate value on each.
    Components meet only in `farhand.collectives`.
    """

    defers_errors = True  # every component starts before any is waited for

    def __init__(self, devices: Sequence[Device | str]) -> None:
        if isinstance(devices, str) or not devices:
            raise InvalidArgumentError(
                f"a parallel device needs a list of devices, not {devices!r}"
            )
        self._components = tuple(map(find_device, devices))
        self._lockstep = Lockstep(self)
        super().__init__()

    @property
    def components(self) -> tuple[Device, ...]:
        """The devices that it drives, in order."""
        return self._components

    @property
    def device_ids(self) -> Tensor:
        """An int32 scalar that is 0 on the first component, 1 on the next, and so on."""
        # Outside every scope, so that a function that is being traced gets a real tensor.
        return Tensor(contextvars.Context().run(_Ids, self))

    def pack(self, tensors: Sequence[Any]) -> Tensor:
        """Makes one tensor of a tensor or array for each component. A variable gives its value."""
        if isinstance(tensors, Mapping | Set):
            raise InvalidTypeError(
                f"pack: it takes a list in the components' order, not a {type(tensors).__name__}"
            )
        if len(tensors) != len(self._components):
            raise InvalidArgumentError(
                f"pack: {self} has {len(self._components)} components, "
                f"but got {len(tensors)} values"
            )
        if any(isinstance(tensor, Tensor) and tensor.device is self for tensor in tensors):
            raise InvalidArgumentError(f"pack: a value is packed on {self} already")
        pairs = zip(tensors, self._components, strict=True)
        parts = [asarray(tensor, device=device).handle for tensor, device in pairs]

        def backward(seeds: Sequence[Tensor], positions: Sequence[int]) -> list[Tensor]:
            return list(map(self.unpack(seeds[0]).__getitem__, positions))

        return _recorded("pack", parts, [_Components(self, parts)], backward)[0]

    def unpack(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """Returns the tensor's value on each component."""
        if not isinstance(tensor, Tensor) or tensor.device is not self:
            where = tensor.device if isinstance(tensor, Tensor) else "no device"
            raise InvalidArgumentError(f"unpack: the value is on {where}, not on {self}")
        whole: Any = tensor.handle
        return _recorded("unpack", [whole], whole._handles, lambda seeds, _: [self.pack(seeds)])

    def _members(self) -> Sequence[Device]:
        return self._components

    def _split(self, tensor: Any) -> Sequence[Any]:
        return self.unpack(tensor)

    def _join(self, shares: Sequence[Any]) -> Any:
        return self.pack(shares)

    def _deal(self, numbers: Iterator[int]) -> Operand:
        return _Dealt(self, numbers)

    def _reaches(self, target: Device) -> bool:
        return isinstance(target, CustomDevice)

    def _is_uneven(self, operands: Sequence[Operand], result: Any) -> bool:
        values = (*operands, *(result if type(result) is tuple else [result]))
        return not all(x.spec.known for x in values if isinstance(x, TensorHandle))

    def __enter__(self) -> Self:
        super().__enter__()
        return self

    def _begin(self, scope: Scope) -> None:
        scope.name, scope.device = self._name, self

    def _execute(self, op: OpDef, operands: list[Any], attrs: Attrs, donate: bool) -> Any:
        handles: list[Any] = [x for x in operands if isinstance(x, TensorHandle)]
        is_own = all(type(x) is _Components and x.device is self for x in handles)
        if (
            handles
            and is_own
            and type(self).execute is ParallelDevice.execute
            and not self._deleted
        ):
            is_update = getattr(operands[0], "_writer", None) == threading.get_ident()
            donate = donate and is_update and handles[0]._is_sole_holder()
            rows = [x._handles if type(x) is _Components else x for x in operands]
            if made := self._lockstep.run(op, rows, attrs, donate=donate, is_update=is_update):
                if is_update:
                    handles[0]._writer = None
                return _Components(self, made)
        return super()._execute(op, operands, attrs, donate)

    def execute(self, operation: Operation) -> CustomHandle | tuple[CustomHandle, ...]:
        shares = list(map(self._shares, operation.inputs))
        if operation.name == "variable" and operation.attrs["shared_name"] is not None:
            self._check_sharing(operation.attrs["shared_name"])
        if isinstance(operation._op, GroupOp):
            name = operation._op.label
            raise InvalidArgumentError(
                f"{name}: a list's items are the ranks, but on {self} the components are. For a "
                f"collective of each item, put the list in a dict: {name}({{0: tensors}})[0]"
            )
        if isinstance(operation._op, CollectiveOp):
            if "group" in operation.attrs:
                raise InvalidArgumentError(
                    f"{operation.name}: the components of {self} are the group, so it takes none"
                )
            pairs = zip(shares[0], self._components, strict=True)
            ranks = [asarray(share, device=device) for share, device in pairs]
            results = _collective(operation, ranks)
        else:
            results = [
                operation.execute_on(device, [share[index] for share in shares])
                for index, device in enumerate(self._components)
            ]
        if isinstance(results[0], tuple):
            return tuple(
                _Components(self, map(_HANDLE, parts)) for parts in zip(*results, strict=True)
            )
        return _Components(self, map(_HANDLE, results))

    def _check_sharing(self, name: str) -> None:
        tasks = [d.task for d in composites.leaves(self) if not isinstance(d, CustomDevice)]
        if repeated := [task for task in tasks if tasks.count(task) > 1]:
            raise InvalidArgumentError(
                f"{repeated[0]} has several components of {self}, but only one variable named "
                f"{name!r}, which would get the updates of them all. Leave out shared_name, or "
                "put each component on a worker of its own"
            )

    def _shares(self, operand: Any) -> Sequence[Any]:
        if isinstance(operand, _Components):
            return operand._tensors()
        return operand._shares if isinstance(operand, _Dealt) else [operand] * len(self._components)

    def copy_to_device(self, tensor: Tensor) -> CustomHandle:
        return _Components(self, [tensor.to_device(device).handle for device in self._components])

    def copy_from_device(self, handle: _Components) -> Tensor:
        if len(handle._handles) > 1:
            raise UnsupportedError(
                f"a tensor on {self} has {len(handle._handles)} values, so it can't be read or "
                "moved as one; unpack it first, and use the parts outside the device's `with` block"
            )
        return handle._tensors()[0]

    def gradient_from_device(self, gradient: Tensor, device: Device) -> Tensor:
        parts = [
            part.device._release_gradient(part, device).to_device(device)
            for part in self.unpack(gradient)
        ]
        with scope.device(device):
            return functools.reduce(add, parts)


def _recorded(
    name: str, operands: list[TensorHandle], values: list[TensorHandle], backward: Backward
) -> tuple[Tensor, ...]:
    """Returns `values` under new handles, which tapes know to come from `operands`."""
    results = [dispatch(STOP_GRADIENT, [x], {}, x.device) for x in values]
    for result, value in zip(results, values, strict=True):
        result._is_snapshot = value._is_snapshot
    record_call(name, operands, results, backward)
    return tuple(map(Tensor, results))


def _collective(operation: Operation, ranks: Sequence[Tensor]) -> list[Tensor]:
    """Runs a collective among `ranks`. If those are parallel too, like components meet."""
    inner = [rank.device for rank in ranks if isinstance(rank.device, ParallelDevice)]
    if not inner:
        op = lookup(f"{operation.name}_group")
        attrs = {name: value for name, value in operation.attrs.items() if name != "key"}
        return list(map(Tensor, dispatch(op, [rank.handle for rank in ranks], attrs)))
    if len(inner) != len(ranks) or len({len(device.components) for device in inner}) > 1:
        raise InvalidArgumentError(
            f"{operation.name}: nested parallel devices must all have as many components"
        )
    rows = [device.unpack(rank) for device, rank in zip(inner, ranks, strict=True)]
    columns = [_collective(operation, column) for column in zip(*rows, strict=True)]
    return [device.pack(row) for device, row in zip(inner, zip(*columns, strict=True), strict=True)]
