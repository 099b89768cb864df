"""`ParallelDevice`: many devices driven as one. It is an ordinary custom device."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, Self

import farhand as fh
from farhand._devices.custom import CustomDevice, CustomHandle
from farhand._runtime.scope import Block, Scope
from farhand.errors import InvalidArgumentError, InvalidTypeError, UnsupportedError


class _Components(CustomHandle):
    """One value for each component device. They share a dtype, and their shapes may differ."""

    def __init__(self, device: ParallelDevice, tensors: Sequence[fh.Tensor]) -> None:
        self._handles = [tensor.handle for tensor in tensors]
        dtypes = {handle.dtype for handle in self._handles}
        if len(dtypes) > 1:
            listed = ", ".join(handle.dtype.name for handle in self._handles)
            raise InvalidTypeError(f"the components of a tensor need one dtype, not {listed}")
        super().__init__(device, *dtypes)

    def _tensors(self) -> list[fh.Tensor]:
        return [fh.Tensor(handle) for handle in self._handles]

    def compute_shape(self) -> Sequence[int | None] | None:
        shapes = {handle.spec.shape for handle in self._handles}
        if None in shapes or len(set(map(len, shapes))) > 1:
            return None
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]

    def summarize(self) -> str:
        return "{" + ",\n ".join(f"{tensor.device}: {tensor}" for tensor in self._tensors()) + "}"

    def wait(self) -> None:
        for handle in self._handles:
            handle.wait()


class _Ids(_Components):
    """The components' numbers. They are made at each use, so a trace's outlive any worker."""

    def __init__(self, device: ParallelDevice) -> None:
        CustomHandle.__init__(self, device, fh.int32)
        self._devices = device.components

    @property
    def _handles(self) -> list[fh.TensorHandle]:  # type: ignore[override]
        ids = (fh.full((), i, dtype=fh.int32, device=d).handle for i, d in enumerate(self._devices))
        return contextvars.Context().run(lambda: list(ids))  # outside every scope and trace

    def compute_shape(self) -> Sequence[int]:
        return ()


class Dealt(CustomHandle):
    """An operand that is another Python int on each component, so that nothing is uploaded."""

    def __init__(self, device: ParallelDevice, numbers: Iterator[int]) -> None:
        super().__init__(device, fh.int64)
        self._shares = [
            fh.Tensor(Dealt(inner, numbers)) if isinstance(inner, ParallelDevice) else next(numbers)
            for inner in device.components
        ]

    def compute_shape(self) -> Sequence[int]:
        return ()


class ParallelDevice(CustomDevice, Block):
    """Runs each op once on every component device, each with its own share of the operands.

    Use it as a `with` block, or wherever a device is named. Plain tensors and scalars go to every
    component, and their gradients are summed. A `Variable` made here has a separate value on each.
    Components meet only in `farhand.collectives`.
    """

    defers_errors = True  # every component starts before any is waited for

    def __init__(self, devices: Sequence[fh.Device | str]) -> None:
        if isinstance(devices, str) or not devices:
            raise InvalidArgumentError(
                f"a parallel device needs a list of devices, not {devices!r}"
            )
        self._components = tuple(map(fh.find_device, devices))
        super().__init__()

    @property
    def components(self) -> tuple[fh.Device, ...]:
        """The devices that it drives, in order."""
        return self._components

    @property
    def device_ids(self) -> fh.Tensor:
        """An int32 scalar that is 0 on the first component, 1 on the next, and so on."""
        # Outside every scope, so that a function that is being traced gets a real tensor.
        return fh.Tensor(contextvars.Context().run(_Ids, self))

    def pack(self, tensors: Sequence[Any]) -> fh.Tensor:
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
        if any(isinstance(tensor, fh.Tensor) and tensor.device is self for tensor in tensors):
            raise InvalidArgumentError(f"pack: a value is packed on {self} already")

        @fh.custom_gradient
        def pack(*parts: fh.Tensor) -> Any:
            return fh.Tensor(_Components(self, parts)), self.unpack

        pairs = zip(tensors, self._components, strict=True)
        packed: fh.Tensor = pack(*(fh.asarray(tensor, device=device) for tensor, device in pairs))
        return packed

    def unpack(self, tensor: fh.Tensor) -> tuple[fh.Tensor, ...]:
        """Returns the tensor's value on each component."""
        if not isinstance(tensor, fh.Tensor) or tensor.device is not self:
            where = tensor.device if isinstance(tensor, fh.Tensor) else "no device"
            raise InvalidArgumentError(f"unpack: the value is on {where}, not on {self}")

        @fh.custom_gradient
        def unpack(packed: Any) -> Any:
            return tuple(packed.handle._tensors()), lambda *gradients: self.pack(gradients)

        return tuple(unpack(tensor))

    def __enter__(self) -> Self:
        super().__enter__()
        return self

    def _begin(self, scope: Scope) -> None:
        scope.name, scope.device = self._name, self

    def execute(self, operation: fh.Operation) -> CustomHandle | tuple[CustomHandle, ...]:
        shares = list(map(self._shares, operation.inputs))
        if operation.name == "variable" and operation.attrs["shared_name"] is not None:
            self._check_sharing(operation.attrs["shared_name"])
        if operation.name in fh.collectives.__all__:
            if "group" in operation.attrs:
                raise InvalidArgumentError(
                    f"{operation.name}: the components of {self} are the group, so it takes none"
                )
            pairs = zip(shares[0], self._components, strict=True)
            ranks = [fh.asarray(share, device=device) for share, device in pairs]
            results = _collective(operation, ranks)
        elif (name := operation.name.removesuffix("_group")) in fh.collectives.__all__:
            raise InvalidArgumentError(
                f"{name}: a list's items are the ranks, but on {self} the components are. For a "
                f"collective of each item, put the list in a dict: {name}({{0: tensors}})[0]"
            )
        else:
            results = [
                operation.execute_on(device, [share[index] for share in shares])
                for index, device in enumerate(self._components)
            ]
        if isinstance(results[0], tuple):
            return tuple(_Components(self, parts) for parts in zip(*results, strict=True))
        return _Components(self, results)

    def _check_sharing(self, name: str) -> None:
        tasks = [device.task for device in _plain_devices(self)]
        if repeated := [task for task in tasks if tasks.count(task) > 1]:
            raise InvalidArgumentError(
                f"{repeated[0]} has several components of {self}, but only one variable named "
                f"{name!r}, which would get the updates of them all. Leave out shared_name, or "
                "put each component on a worker of its own"
            )

    def _shares(self, operand: Any) -> Sequence[Any]:
        if isinstance(operand, _Components):
            return operand._tensors()
        return operand._shares if isinstance(operand, Dealt) else [operand] * len(self._components)

    def copy_to_device(self, tensor: fh.Tensor) -> CustomHandle:
        return _Components(self, [tensor.to_device(device) for device in self._components])

    def copy_from_device(self, handle: _Components) -> fh.Tensor:
        if len(handle._handles) > 1:
            raise UnsupportedError(
                f"a tensor on {self} has {len(handle._handles)} values, so it can't be read or "
                "moved as one; unpack it first, and use the parts outside the device's `with` block"
            )
        return handle._tensors()[0]

    def gradient_from_device(self, gradient: fh.Tensor, device: fh.Device) -> fh.Tensor:
        parts = [
            part.device.gradient_from_device(part, device)
            if isinstance(part.device, CustomDevice)
            else part.to_device(device)
            for part in self.unpack(gradient)
        ]
        with fh.device(device):
            return functools.reduce(fh.add, parts)


def plain_parts(tensor: fh.Tensor) -> list[fh.Tensor]:
    """Returns a tensor's values, on devices that aren't parallel. A plain tensor has one."""
    device = tensor.device
    if not isinstance(device, ParallelDevice):
        return [tensor]
    return [leaf for part in device.unpack(tensor) for leaf in plain_parts(part)]


def _plain_devices(device: fh.Device) -> list[fh.Device]:
    """Returns the devices beneath a parallel one. What a custom device does is its own affair."""
    if isinstance(device, ParallelDevice):
        return [leaf for part in device.components for leaf in _plain_devices(part)]
    return [] if isinstance(device, CustomDevice) else [device]


def _collective(operation: fh.Operation, ranks: Sequence[fh.Tensor]) -> list[fh.Tensor]:
    """Runs a collective among `ranks`. If those are parallel too, like components meet."""
    inner = [rank.device for rank in ranks if isinstance(rank.device, ParallelDevice)]
    if not inner:
        return list(getattr(fh.collectives, operation.name)(list(ranks), **operation.attrs))
    if len(inner) != len(ranks) or len({len(device.components) for device in inner}) > 1:
        raise InvalidArgumentError(
            f"{operation.name}: nested parallel devices must all have as many components"
        )
    rows = [device.unpack(rank) for device, rank in zip(inner, ranks, strict=True)]
    columns = [_collective(operation, column) for column in zip(*rows, strict=True)]
    return [device.pack(row) for device, row in zip(inner, zip(*columns, strict=True), strict=True)]
