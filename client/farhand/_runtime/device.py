"""The two things that every backend supplies: a device, and a handle to a value on it."""

from __future__ import annotations

import abc
import contextlib
import math
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from farhand._base.call_sites import stack_level
from farhand_core.dtypes import Array, DType, Scalar
from farhand_core.errors import InvalidArgumentError
from farhand_core.memory.sizes import format_size
from farhand_core.names import LOCAL_JOB, DeviceName, TaskName
from farhand_core.net.waits import limited
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.ops.slices import ASSIGN_SLICE, SLICE, UPDATE_SLICE, Bounds
from farhand_core.ops.views import GETITEM, Path
from farhand_core.specs import Box, TensorSpec, spec_of
from farhand_core.timeline import WAIT, Stopwatch, timing

_Tensor = TypeVar("_Tensor")  # `Tensor` itself lies a layer above

Update: TypeAlias = tuple[OpDef, list[Any], Attrs]
"""An op that changes the variable whose cell is its first operand."""


class TensorHandle:
    """Names one immutable value on one device. The value is freed when its handle is.

    Attributes:
        spec: The value's shape and dtype.
        device: Where the value lives.
    """

    __slots__ = ("__weakref__", "_copies", "_is_snapshot", "_offsets", "_writes", "device", "spec")

    _offsets: Any  # unset but for integers that `_tensor.offsets` has noted
    _writes: int  # unset for none, so that making a handle costs no more

    _is_unsized = False
    """Whether values decide a size that this process has yet to hear. Reading `spec` then waits."""

    outline: Any = property(
        operator.attrgetter("spec"),
        doc="The spec, with `None` for each size that would take a wait.",
    )

    def __init__(self, device: Device, spec: TensorSpec) -> None:
        self.device = device
        self.spec = spec
        self._copies: dict[int, TensorHandle] | None = None  # by the id of their device
        self._is_snapshot = False  # a variable's cell or value, which follows other operands

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.spec.dtype

    def _write_count(self) -> int:
        """Returns how often a tensor that pointed here has been written to, and so moved on."""
        return getattr(self, "_writes", 0)

    def _updated(self, start: Callable[[], TensorHandle]) -> TensorHandle:
        """Returns `start()`, the result of one op that is to take this value's place.

        If the op fails later, its result is this value again once the failure has been raised.
        """
        return start()

    def _may_be_overwritten(self) -> None:
        """Hears that a write which it was donated to was interrupted, so it keeps its tensor."""

    def _member_specs(self) -> list[TensorSpec]:
        """Returns the spec of the share that each of the device's `_members` has."""
        return [self.spec]

    def _sketch(self, *, as_svg: bool) -> tuple[str, str]:
        """Returns the layout of a sharded value in a few words, and a picture of it."""
        return "", ""

    def _split_over(self) -> tuple[Any, ...] | None:
        """Returns, for a value on a mesh, the `names` with which `reshard` lays out its like."""
        return None

    def _tiles(self) -> list[tuple[Box, TensorHandle]]:
        """Returns each copy of each tile, in C order. Only a sharded value has several."""
        return [(tuple([(0, size) for size in self.shape]), self)]

    def wait(self, *, timeout: float | None = None) -> None:
        """Waits until the value is computed, without fetching it. Raises if computing it failed."""
        with limited(timeout, "waiting for a tensor"):
            self._wait()

    def _wait(self) -> None:
        """Has nothing to do on a device whose ops are over when they return."""

    def summarize(self) -> str | None:
        """Returns what `repr` shows in place of the values, if anything."""
        return None

    def __reduce__(self) -> Any:
        raise TypeError("a TensorHandle can't be copied or pickled; fetch its tensor with .numpy()")

    def __repr__(self) -> str:
        return f"<TensorHandle shape={self.shape} dtype={self.dtype} device={self.device}>"


Operand: TypeAlias = TensorHandle | Scalar


def slice_write(path: Path, form: str, op: OpDef | None) -> tuple[OpDef, Attrs]:
    """Returns the op and attributes that assign to a slice, or else apply `op` to it."""
    attrs = {"path": path, "form": form}
    return (UPDATE_SLICE, {**attrs, "op": op.name}) if op else (ASSIGN_SLICE, attrs)


class Device(abc.ABC):
    """A place where tensors live and ops run. `str(device)` is its full name.

    As a NumPy dtype equals its name, a device equals any name that fits it and starts with "/".

    Attributes:
        defers_errors: Whether ops here always behave as they do under `deferred_errors`.
    """

    defers_errors = False

    _is_remote = False

    _attraction = 0
    """An op goes to the operand whose device has most: see `placement`."""

    _defers_views = False
    """Whether a view's op may be left out until the view is read."""

    _mends_views = True
    """Whether a view that is taken here outlasts a cancellation, and a failed write to its root."""

    _unwanted_passes: tuple[str, ...] = ()
    """The graph passes that are off for a function that runs here."""

    _backward_pass: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    """Is around a tape's ops here, most of whose results nothing needs for a while."""

    _runs_slices = False
    """Whether small slices go through `_read_slice` and `_write_slice`."""

    _memory_limit: float = math.inf
    """The most that one op's results may take."""

    _retired = False
    """Whether the process behind this object is gone. `_successor` finds its replacement."""

    def __init__(self, name: DeviceName, owner: object = None) -> None:
        self._name = name
        self._owner = owner  # devices of two sessions differ even where their names agree

    @property
    def task(self) -> TaskName:
        """The name of the process that has this device."""
        name = self._name
        return TaskName(name.job or LOCAL_JOB, name.replica or 0, name.task or 0)

    @abc.abstractmethod
    def _execute(self, op: OpDef, operands: list[Operand], attrs: Attrs, donate: bool) -> Any:
        """Starts `op` on handles of this device. Returns a handle, or a tuple of them.

        With `donate`, the caller is the first operand's last holder and is about to drop it.
        """

    @abc.abstractmethod
    def _upload(self, array: Array) -> TensorHandle:
        """Returns a handle to a copy of `array`, which the caller is then free to change."""

    @abc.abstractmethod
    def _download(self, handles: Sequence[Any]) -> Callable[[], list[Array]]:
        """Starts reading `handles`. Returns a function that waits for new arrays of them."""

    def _timed(
        self, wait: Callable[[], list[Array]], handles: Sequence[TensorHandle]
    ) -> Callable[[], list[Array]]:
        """Has the wait for a download show in a profile, if one is being taken."""
        if not timing.observer:
            return wait
        detail = f"{format_size(sum([x.spec.nbytes for x in handles]))} from {self}"

        def timed() -> list[Array]:
            with Stopwatch(WAIT, "read", detail):
                return wait()

        return timed

    def _read_slice(
        self, x: Any, form: str, bounds: Bounds, spec: TensorSpec, copy: bool
    ) -> TensorHandle:
        """Starts a `slice`, whose result the caller knows to have this `spec`."""
        part: TensorHandle = self._execute(SLICE, [x, *bounds], {"form": form, "copy": copy}, False)
        return part

    def _write_slice(
        self,
        x: Any,
        value: Any,
        path: Path,
        form: str,
        bounds: Bounds,
        op: OpDef | None,
        donate: bool,
    ) -> TensorHandle:
        """Returns what takes the place of `x`, after a write that the caller has checked."""
        write, attrs = slice_write(path, form, op)
        return x._updated(lambda: self._execute(write, [x, value, *bounds], attrs, donate))  # type: ignore[no-any-return]

    def _check_rivals(self, op: OpDef, rivals: Sequence[TensorHandle]) -> None:  # noqa: B027
        """Raises if an op can't have these operands, whose devices attract as much as this one."""

    def _execute_with_guests(
        self, op: OpDef, operands: list[Any], attrs: Attrs, donate: bool
    ) -> Any:
        """Like `_execute`, but some operands are on other devices."""
        first = operands[0]
        if op is GETITEM and id(self) not in (first._copies or ()):  # only the part travels
            self._apply_policy(op, first)
            return self._copy_in(first.device._execute(op, operands, attrs, False))
        # Operands that don't fit should fail before any of them has moved.
        op.result_specs(list(map(spec_of, operands)), attrs)
        moved = [self._bring(op, x) if isinstance(x, TensorHandle) else x for x in operands]
        return self._execute(op, moved, attrs, donate and moved[0] is first)

    def _execute_group(
        self, op: OpDef, ranks: list[TensorHandle], attrs: Attrs, results: list[TensorSpec]
    ) -> Any:
        """Starts a collective among `ranks`, wherever they are. Its results may be anywhere."""
        return self._execute(op, list(map(self._take, ranks)), attrs, False)

    def _bring(self, op: OpDef, handle: TensorHandle) -> TensorHandle:
        if handle.device is self:
            return handle
        self._apply_policy(op, handle)
        if not handle.device._lends(op, handle):
            return self._copy_in(handle)
        if handle._copies is None:
            handle._copies = {}
        copies = handle._copies
        copy = copies.get(id(self))
        if copy is None or not self._is_sound(copy):
            copy = copies[id(self)] = self._copy_in(handle)
        return copy

    def _apply_policy(self, op: OpDef, handle: TensorHandle) -> None:
        policy = getattr(self._owner or handle.device._owner, "copy_policy", "silent")
        if policy == "silent":
            return
        text = f"{op.name} runs on {self}, but an operand is on {handle.device}"
        if policy == "explicit":
            raise InvalidArgumentError(f"{text}; move it with .to_device(), or relax copy_policy")
        warnings.warn(f"{text}, so it is copied", stacklevel=stack_level())

    def _take(self, handle: TensorHandle) -> TensorHandle:
        return handle if handle.device is self else self._copy_in(handle)

    def _copy_in(self, handle: TensorHandle) -> TensorHandle:
        """Returns a copy on this device of a value on another."""
        return handle.device._copy_out(handle, self)

    def _copy_out(self, handle: Any, target: Device) -> TensorHandle:
        """Copies a value to a device that knows no better way than through this process."""
        return target._upload(self._download([handle])()[0])

    def _lends(self, op: OpDef, handle: TensorHandle) -> bool:
        """Hears that `op` is to run elsewhere on a copy. Tells whether that may be remembered."""
        return True

    def _is_sound(self, copy: TensorHandle) -> bool:
        """Tells whether a remembered copy on this device may be used again."""
        return True

    def _execute_together(self, updates: Sequence[Update]) -> bool:
        """Starts updates that need no wait, if they cost less that way. Tells whether it has."""
        return False

    def _expect(self, op: Any, drive: Any) -> None:  # noqa: B027
        """Hears of a function's op, with a `drive` that issues a graph's ops one by one."""

    def _forget(self, op: OpDef) -> None:  # noqa: B027
        """Lets go of what is kept for a function that won't be called again."""

    def _successor(self) -> Device:
        return self

    # A composite is made of other devices, and answers the rest otherwise. See `composites`.

    def _members(self) -> Sequence[Device]:
        """Returns the devices that each have a share of every value here."""
        return (self,)

    def _split(self, tensor: _Tensor) -> Sequence[_Tensor]:
        """Returns each member's share of a tensor that is here. Derivatives pass through."""
        return (tensor,)

    def _join(self, shares: Sequence[_Tensor]) -> _Tensor:
        """Undoes `_split`."""
        return shares[0]

    def _deal(self, numbers: Iterator[int]) -> Operand:
        """Returns an operand that is the next of `numbers` in each place where an op here runs."""
        return next(numbers)

    def _reaches(self, target: Device) -> bool:
        """Tells whether an op on `target` can take a value from here as one operand."""
        return True

    def _unwrap(self, handle: TensorHandle) -> TensorHandle:
        """Returns a value from here as one in the memory of a process."""
        return handle

    def _storage(self) -> Device | None:
        """Returns the device that reads and writes files for this one, if any does."""
        return self

    def _release_gradient(self, gradient: _Tensor, target: Device) -> _Tensor:
        """Returns a gradient that was computed here, fit to be copied to its value's device."""
        return gradient

    def _is_uneven(self, operands: Sequence[Operand], result: Any) -> bool:
        """Tells whether only the members know the sizes in an op that has run here."""
        return False

    # On a mesh one value is made of tiles, which are ordinary values on its workers.

    def _hosts(self) -> Sequence[Device]:
        """Returns the devices that have the tiles."""
        return (self,)

    def _tiling(self, spec: TensorSpec) -> list[tuple[Box, Device]]:
        """Returns where each copy of each tile of a new value belongs."""
        return [(tuple([(0, size) for size in spec.shape]), self)]

    def _from_tiles(self, tiles: Sequence[tuple[Box, TensorHandle]]) -> TensorHandle:
        """Undoes `TensorHandle._tiles`."""
        return tiles[0][1]

    def _in_runs(self, handle: TensorHandle) -> TensorHandle:
        """Returns a value from here in tiles that each lie in long runs of its C order."""
        return handle

    def _in_chunks(self, handle: TensorHandle, chunk: Sequence[int]) -> TensorHandle:
        """Returns a value from here in tiles that are each made of whole chunks of a shape."""
        return handle

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str) and other.startswith("/"):
            name = DeviceName.parse(other)
            return DeviceName(type="CPU").refined(name).matches(self._name)
        if not isinstance(other, Device):
            return NotImplemented
        return self is other or (self._name == other._name and self._owner is other._owner)

    def __hash__(self) -> int:
        return hash(self._name)

    def __deepcopy__(self, memo: object) -> Device:
        return self

    def __str__(self) -> str:
        return str(self._name)

    def __repr__(self) -> str:
        return f"<Device {self._name}>"
