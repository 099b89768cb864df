"""A published tree as text, and back.

The text has the nest, and each tensor's spec and cuts. Tiles are numbered through the whole tree.
It doesn't say where any of them is, so they can move: workers tell which ones they have.
"""

from __future__ import annotations

import collections
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from farhand._base.trees import fold, is_builtin
from farhand._remote.device import RemoteDevice
from farhand._remote.handles import RemoteHandle
from farhand._runtime import scope
from farhand._runtime.device import TensorHandle
from farhand._runtime.examples import check_readable
from farhand._sharding.handles import MeshHandle
from farhand._sharding.layouts import Layout
from farhand._sharding.mesh import Mesh
from farhand._tensor.tensor import Tensor
from farhand_core import dtypes
from farhand_core.errors import InvalidArgumentError, InvalidTypeError, LimitExceededError
from farhand_core.limits import MAX_ATTRIBUTE_BYTES
from farhand_core.specs import TensorSpec

_PLAIN = (str, int, float, type(None))


class Tile(NamedTuple):
    """One copy of a tile, or a whole tensor that is not on a mesh."""

    number: int
    handle: RemoteHandle


class Described:
    """A tree of one session's tensors, with the values that they have now.

    Attributes:
        devices: Those that have a tile, or are in the mesh of one.
    """

    def __init__(self, tree: Any, session: object) -> None:
        self.tiles: list[Tile] = []
        self.devices: list[Any] = []
        self._session = session
        self._steps: list[Any] = []  # each container follows its items
        self._meshes: dict[Mesh, int] = {}
        self._count = 0
        fold(self._add_leaf, self._add_container, tree, is_builtin)
        meshes = [
            ([str(x.task) for x in mesh.devices], mesh.axes, mesh._crew.min_shard_bytes)
            for mesh in self._meshes
        ]
        whole = {"steps": self._steps, "meshes": meshes, "tiles": self._count}
        self.text = json.dumps(whole).encode()
        if len(self.text) > MAX_ATTRIBUTE_BYTES:
            raise LimitExceededError(
                f"publish: all but the tensors' values takes at most {MAX_ATTRIBUTE_BYTES} bytes, "
                f"not {len(self.text)}"
            )

    def _add_container(self, container: Any, items: list[None]) -> None:
        if isinstance(container, dict):
            if odd := [key for key in container if not isinstance(key, _PLAIN)]:
                raise InvalidTypeError(f"publish: a key is a string or a number, not {odd[0]!r}")
            self._steps.append(["dict", list(container)])
        elif hasattr(container, "_fields"):
            self._steps.append(["record", container._fields, type(container).__name__])
        else:
            self._steps.append(["list" if isinstance(container, list) else "tuple", len(items)])

    def _add_leaf(self, leaf: Any) -> None:
        if isinstance(leaf, Tensor):
            self._add_tensor(leaf.handle, leaf._is_scalar)
        elif isinstance(leaf, _PLAIN):
            self._steps.append(["plain", leaf])
        else:
            raise InvalidTypeError(
                "publish: it takes tensors on workers, with strings, numbers and None beside "
                f"them, and not a {type(leaf).__name__}"
            )

    def _add_tensor(self, handle: TensorHandle, is_scalar: bool) -> None:
        check_readable(handle)
        device, first = handle.device, self._count
        if not isinstance(handle, MeshHandle | RemoteHandle):
            raise InvalidArgumentError(
                f"publish: a tensor is on {device}, and only workers and meshes keep data. "
                "Move it with .to_device()"
            )
        if device._owner is not self._session:
            raise InvalidArgumentError(f"publish: a tensor on {device} is another session's")
        entry = {"dtype": dtypes.name_of(handle.dtype), "shape": handle.shape, "first": first}
        entry["is_scalar"] = is_scalar
        if isinstance(handle, RemoteHandle):
            self.tiles.append(Tile(first, handle))
            self.devices.append(device)
            self._count += 1
        else:
            assert isinstance(device, Mesh)
            entry["cuts"] = handle.layout.cuts
            entry["mesh"] = self._meshes.setdefault(device, len(self._meshes))
            for number, owners in enumerate(handle.layout.owners):
                self.tiles += [Tile(first + number, handle.tile(number, w)) for w in owners]
            self.devices += device.devices
            self._count += len(handle.layout.owners)
        self._steps.append(["tensor", entry])


class Rebuilt:
    """A tree whose `tiles` have ids, under which their workers have yet to put them.

    Args:
        places: The devices that have each tile.
        keepers: The CPUs of the workers that have a share, though it be empty.
    """

    def __init__(
        self,
        text: bytes,
        places: Mapping[int, Sequence[RemoteDevice]],
        keepers: Sequence[RemoteDevice],
    ) -> None:
        whole = json.loads(text)
        self.tiles: list[Tile] = []
        self._places = places
        tensors = [step[1] for step in whole["steps"] if step[0] == "tensor"]
        self._meshes = [
            self._mesh([x for x in tensors if x.get("mesh") == number], keepers, *settings)
            for number, settings in enumerate(whole["meshes"])
        ]
        stack: list[Any] = []
        for step in whole["steps"]:
            stack.append(self._node(step, stack))
        (self.tree,) = stack

    def _node(self, step: list[Any], stack: list[Any]) -> Any:
        def taken(count: int) -> list[Any]:
            return [stack.pop() for _ in range(count)][::-1]

        match step:
            case ["tensor", entry]:
                tensor = Tensor(self._handle(entry))
                return tensor if entry["is_scalar"] else tensor._as_array()
            case ["dict", keys]:
                return dict(zip(keys, taken(len(keys)), strict=True))
            case ["record", fields, name]:
                return collections.namedtuple(name, fields, rename=True)(*taken(len(fields)))
            case ["list", count]:
                return taken(count)
            case ["tuple", count]:
                return tuple(taken(count))
        return step[1]

    def _handle(self, entry: dict[str, Any]) -> TensorHandle:
        spec, first = TensorSpec(entry["shape"], dtypes.from_name(entry["dtype"])), entry["first"]
        if "mesh" not in entry:
            self.tiles.append(Tile(first, plain := RemoteHandle(self._places[first][0], spec)))
            return plain
        mesh = self._meshes[entry["mesh"]]
        workers = {device: worker for worker, device in enumerate(mesh.devices)}
        owners = [tuple(sorted(workers[x] for x in self._places[n])) for n in _numbers(entry)]
        layout = Layout(tuple(map(tuple, entry["cuts"])), tuple(owners))
        handle = MeshHandle(mesh, mesh._forms.of(spec, layout))
        for number, holders in enumerate(owners):
            self.tiles += [Tile(first + number, handle.tile(number, w)) for w in holders]
        return handle

    def _mesh(
        self,
        tensors: list[dict[str, Any]],
        keepers: Sequence[RemoteDevice],
        tasks: list[str],
        axes: dict[str, int],
        min_shard_bytes: int,
    ) -> Mesh:
        """Prefers a mesh that the program has, since an op can't have operands on two."""
        holders = {x for entry in tensors for n in _numbers(entry) for x in self._places[n]}
        current = scope.current_scope().device
        if isinstance(current, Mesh) and _is_live(current) and holders <= {*current.devices}:
            return current
        by_task = {str(device.task): device for device in keepers}
        devices = [by_task[task] for task in tasks if task in by_task]
        devices += sorted(holders - {*devices}, key=str)
        if len(devices) != len(tasks):
            axes = {"all": len(devices)}
        for known in list(scope.own_devices.values()):
            is_alike = isinstance(known, Mesh) and (known.devices, known.axes) == (
                (*devices,),
                axes,
            )
            if is_alike and _is_live(known):
                return known  # type: ignore[return-value]
        return Mesh(devices, axes=axes, min_shard_bytes=min_shard_bytes)


def tile_count(text: bytes) -> int:
    count: int = json.loads(text)["tiles"]
    return count


def _numbers(entry: dict[str, Any]) -> range:
    count = math.prod(len(cuts) - 1 for cuts in entry["cuts"])
    return range(entry["first"], entry["first"] + count)


def _is_live(mesh: Any) -> bool:
    return not any(device._retired for device in mesh.devices)
