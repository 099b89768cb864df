"""`Mesh`: several workers as one device, with each large tensor split among them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

from farhand._array.creation import asarray
from farhand._array.manipulation import concat
from farhand._base import background
from farhand._base.conversion import to_array, to_int
from farhand._remote.device import RemoteDevice
from farhand._runtime import scope
from farhand._runtime.device import Device
from farhand._runtime.dispatch import dispatch
from farhand._runtime.examples import check_readable
from farhand._runtime.recorder import record_call
from farhand._runtime.scope import Block, Scope, find_device
from farhand._runtime.tracing import current_trace
from farhand._sharding.builder import Builder, Piece, Sharded
from farhand._sharding.crew import MIN_SHARD_BYTES, Crew
from farhand._sharding.device import MeshDevice
from farhand._sharding.grids import Grid, Names
from farhand._sharding.handles import MeshHandle
from farhand._sharding.layouts import Box, corner_of, volume, whole, with_span
from farhand._sharding.movement import Want, joined, take_all
from farhand._tensor.tensor import Tensor, holds_tensors
from farhand_core.errors import InvalidArgumentError, InvalidTypeError, UnsupportedError
from farhand_core.names import DeviceName
from farhand_core.net.waits import twin
from farhand_core.ops.base.operands import axis_index
from farhand_core.ops.copies import RESHARD
from farhand_core.ops.manipulation import CONCAT
from farhand_core.specs import TensorSpec


class Mesh(MeshDevice, Block):
    """Runs ordinary array code on several workers, which each hold a part of every large tensor.

    Use it as a `with` block, or wherever a device is named. A tensor on it has its whole shape, and
    every op gives what it would on one device, but for rounding. The mesh chooses layouts itself,
    and workers exchange what they need directly.

    Args:
        devices: One device of each worker, or a partial name for all that fit it.
        axes: The name and size of each axis of a grid, which the devices fill in C order. By
            default there is one axis, "all".
        min_shard_bytes: A new tensor of this size or more is split. A smaller one is replicated.
    """

    def __init__(
        self,
        devices: Sequence[Device | str] | str,
        *,
        axes: Mapping[str, int] | None = None,
        min_shard_bytes: int = MIN_SHARD_BYTES,
    ) -> None:
        if (min_shard_bytes := to_int(min_shard_bytes, "min_shard_bytes")) < 0:
            raise InvalidArgumentError(f"min_shard_bytes can't be negative: {min_shard_bytes}")
        members = _members(devices)
        super().__init__(Crew(members, Grid(axes, len(members)), min_shard_bytes))

    @property
    def devices(self) -> tuple[Device, ...]:
        """The devices that hold the shards, in order."""
        return self._crew.devices

    @property
    def axes(self) -> dict[str, int]:
        """The size of each axis, by name."""
        return dict(self._crew.grid.sizes)

    def shard(self, x: Any, /, *layout: str | tuple[str, ...] | None) -> Tensor:
        """Returns `x` on this mesh, split evenly as `layout` says.

        Args:
            layout: For each leading axis of `x`, the mesh axis to split it over, a tuple of them,
                or `None`. The tensor is replicated over the other mesh axes, so `shard(x)` is whole
                on every worker.
        """
        if not isinstance(x, Tensor) and not holds_tensors(x) and current_trace() is None:
            array = to_array(x)
            chosen = self._crew.named(TensorSpec(array.shape, array.dtype), layout)
            return Tensor(self._upload(array, chosen))._as_array()
        x = asarray(x, device=self)
        names = self._crew.grid.checked(layout, x._spec.shape)
        return Tensor(dispatch(RESHARD, [x.handle], {"names": names}, self))._as_array()

    shard_async = twin(shard, background.on_thread)

    def layout(self, x: Tensor, /) -> Names:
        """Returns the mesh axis that each axis of `x` is split over: one, several or `None`."""
        return self._crew.grid.names(self._own("layout", x).layout)

    def shards(self, x: Tensor, /) -> tuple[Tensor, ...]:
        """Returns each device's part of `x` as a plain tensor there. Some may be empty.

        Nothing moves, unless a worker's tiles don't make one block or lie out of the mesh's order.
        """
        handle = self._own("shards", x)
        boxes = self._boxes(handle)

        def taken(plan: Builder) -> list[Piece]:
            sharded = plan.tensor(handle)
            return take_all([Want(sharded, box, worker) for worker, box in enumerate(boxes)])

        def backward(seeds: Sequence[Tensor], positions: Sequence[int]) -> list[Tensor]:
            return [self._summed(seeds, boxes)]

        parts = self._run(taken)
        record_call("shards", [handle], parts, backward)
        return tuple([Tensor(part)._as_array() for part in parts])

    def assemble(self, parts: Sequence[Any], /, axis: int = 0) -> Tensor:
        """Joins tensors along `axis` into one on this mesh, without moving those that are on it.

        Any other part goes to the device at its place in the list.
        """
        _refuse_in_trace("assemble")
        if not isinstance(parts, Sequence):
            raise InvalidTypeError(f"assemble: it takes a list, not a {type(parts).__name__}")
        devices = self.devices
        tensors = [
            x if isinstance(x, Tensor) and x.device in devices
            else asarray(x, device=devices[place * len(devices) // len(parts)])
            for place, x in enumerate(parts)
        ]  # fmt: skip
        handles: list[Any] = [x.handle for x in tensors]
        for handle in handles:
            check_readable(handle)
        try:
            spec: Any = CONCAT.infer(*[x.spec for x in handles], axis=to_int(axis, "the axis"))
        except InvalidArgumentError as error:
            raise type(error)(f"assemble: {error}") from None
        axis, boxes, start = axis_index(axis, spec.ndim), [], 0
        for x in handles:
            boxes.append(with_span(whole(spec.shape), axis, start, start := start + x.shape[axis]))

        def assembled(plan: Builder) -> Sharded:
            pieces = [plan.adopt(x).astype(spec.dtype) for x in handles]
            return joined(zip(boxes, pieces, strict=True))

        def backward(seeds: Sequence[Tensor], positions: Sequence[int]) -> list[Tensor]:
            return [seeds[0][_key(boxes[i])].to_device(homes[i]) for i in positions]

        result, homes = self._run(assembled), [x.device for x in handles]
        record_call("assemble", handles, [result], backward)
        return Tensor(result)

    def __enter__(self) -> Self:
        super().__enter__()
        return self

    def __repr__(self) -> str:
        return f"<Mesh {self._name} {self.axes}>"

    def _begin(self, scope: Scope) -> None:
        scope.name, scope.device = self._name, self

    def _own(self, method: str, x: Any) -> MeshHandle:
        _refuse_in_trace(method)
        if not isinstance(x, Tensor) or x.device is not self:
            where = x.device if isinstance(x, Tensor) else "no device"
            raise InvalidArgumentError(f"{method}: the value is on {where}, not on {self}")
        check_readable(x.handle)
        return x.handle  # type: ignore[return-value]

    def _boxes(self, x: MeshHandle) -> list[Box]:
        """Returns the box that each worker has, if each has one and in order, or else even ones."""
        grid, layout = self._crew.grid, x.layout.coarsened()
        held = [[box for box, owners in layout.tiles if w in owners] for w in self._crew.workers]
        if len(grid.sizes) == 1 and x.spec.ndim:
            corners = [corner_of(box) for boxes in held for box in boxes]
            if max(map(len, held)) == 1 and corners == sorted(corners):
                nothing = with_span(whole(x.shape), next(iter(layout.cut_axes), 0), 0, 0)
                return [boxes[0] if boxes else nothing for boxes in held]
        if {*map(len, held)} == {1} and len(grid.sizes) > 1:
            return [boxes[0] for boxes in held]
        return grid.boxes(x.shape, grid.names(layout))

    def _summed(self, parts: Sequence[Tensor], boxes: Sequence[Box]) -> Tensor:
        """Returns the tensor that plain tensors fill. Those with equal boxes are added up."""
        totals: dict[Box, Tensor] = {}
        for part, box in zip(parts, boxes, strict=True):
            if volume(box) or not any(map(volume, boxes)):
                with scope.device(totals.get(box, part).device):
                    totals[box] = totals[box] + part if box in totals else part
        return self._blocks(sorted(totals.items(), key=lambda item: item[0]), 0)

    def _blocks(self, parts: Sequence[tuple[Box, Tensor]], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0][1].to_device(self)
        spans = sorted({box[axis] for box, _ in parts})
        if len(spans) == len(parts):
            return self.assemble([x for _, x in parts], axis)
        rows = [self._blocks([x for x in parts if x[0][axis] == span], axis + 1) for span in spans]
        with self:
            return concat(rows, axis=axis)


def _key(box: Box) -> tuple[slice, ...]:
    return tuple([slice(*span) for span in box])


def _refuse_in_trace(method: str) -> None:
    if current_trace() is not None:
        raise UnsupportedError(
            f"{method}: a traced function has no shards yet; call this outside it"
        )


def _members(devices: Sequence[Device | str] | str) -> list[RemoteDevice]:
    found: list[Any]
    if isinstance(devices, str):
        name, session = DeviceName.parse(devices), scope.default_session()
        name = DeviceName(type="CPU").refined(name)
        found = [x for x in (session.devices() if session else ()) if name.matches(x._name)]
        if not found:
            why = "" if session else ": there is no session; call farhand.connect(...) first"
            raise InvalidArgumentError(f"no worker's device matches {devices!r}{why}")
    elif isinstance(devices, Sequence) and devices:
        found = list(map(find_device, devices))
    else:
        raise InvalidArgumentError(f"a mesh needs a list of devices or a name, not {devices!r}")
    for device in found:
        if not isinstance(device, RemoteDevice) or device._cpu is not device:
            raise InvalidArgumentError(f"a mesh is made of workers' CPUs, and {device} is not one")
        if device._owner is not found[0]._owner:
            raise InvalidArgumentError(f"{found[0]} and {device} belong to different sessions")
    if len(set(found)) < len(found):
        twice = next(device for device in found if found.count(device) > 1)
        raise InvalidArgumentError(f"a mesh has each device once, but {twice} comes twice")
    return found
