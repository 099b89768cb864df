"""A value on a mesh: one id, from which each worker derives those of its tiles."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from types import MethodType

from farhand._remote import moves
from farhand._remote.handles import RemoteHandle
from farhand._remote.ids import new_id
from farhand._remote.spanning import drain
from farhand._runtime.device import Device, TensorHandle
from farhand._sharding.crew import Crew
from farhand._sharding.grids import Names
from farhand._sharding.layouts import Box, Layout, shape_of
from farhand._sharding.pictures import Picture
from farhand_core.memory.caches import ENTRY_BYTES, Cache
from farhand_core.specs import TensorSpec
from farhand_core.transfer.wire import INLINE_BYTES, KIN

_append = list.append


class Form:
    """A spec and a layout. Equal ones are nearly always one object, which a signature hashes fast.

    Attributes:
        codes: For each copy of each tile, its worker's queue.
        offsets: For each copy of each tile, its id less the value's.
        shapes: Where one of its workers is told of the whole shape, if the dashboard may need it.
    """

    __slots__ = ("codes", "crew", "layout", "offsets", "shapes", "spec")

    def __init__(self, crew: Crew, spec: TensorSpec, layout: Layout) -> None:
        self.crew = crew
        self.spec = spec
        self.layout = layout
        copies = [copy for slots in layout.slots for copy in slots.items()]
        self.codes = [crew.devices[worker]._code for worker, _ in copies]
        self.offsets = [slot * KIN for _, slot in copies]
        is_notable = len(copies) > 1 and spec.nbytes > INLINE_BYTES
        self.shapes = crew.devices[copies[0][0]]._link.batches.shapes if is_notable else None


class Forms:
    def __init__(self, crew: Crew) -> None:
        self.crew = crew
        self._known: Cache[Form] = Cache()

    def of(self, spec: TensorSpec, layout: Layout) -> Form:
        key = spec, layout
        return self._known.get(key) or self._known.add(
            key, Form(self.crew, spec, layout), ENTRY_BYTES + 8 * len(layout.owners)
        )


class MeshHandle(TensorHandle):
    __slots__ = ("__del__", "form", "id", "successor", "witness", "written")

    successor: MeshHandle
    """The owner of `id`, once an update has been given this one's memory."""

    witness: MeshHandle
    """A scalar on every worker that has failed if any tile has. It is unset until it is needed."""

    written: tuple[int, ...]
    """The copies of tiles that have any failed update's error, by place. It is unset for all."""

    def __init__(self, device: Device, form: Form) -> None:
        # This runs for every op. As for a `RemoteHandle`, the finalizer runs no bytecode.
        self.device = device
        self.spec = form.spec
        self.form = form
        self._copies = None
        self._is_snapshot = False
        self.id = id = new_id()
        self.__del__ = MethodType(drain, map(_append, form.codes, map((-id).__sub__, form.offsets)))
        if form.shapes is not None:
            form.shapes += (id, form.spec.ndim, *form.spec.shape)

    @property
    def layout(self) -> Layout:
        return self.form.layout

    def tile(self, number: int, worker: int) -> RemoteHandle:
        """Returns one copy of a tile, to be read or filled. It keeps this handle alive."""
        self.form.crew.tails.release()
        spec = TensorSpec(shape_of(self.layout.tiles[number].box), self.dtype)
        id = self.id + self.layout.slots[number][worker] * KIN
        return RemoteHandle.borrowed(self.form.crew.devices[worker], spec, id, self)

    def _sketch(self, *, as_svg: bool) -> tuple[str, str]:
        crew = self.form.crew
        picture = Picture(crew, self.layout)
        return str(self._split_over()), picture.as_svg() if as_svg else picture.as_text()

    def _split_over(self) -> Names:
        return self.form.crew.grid.names(self.layout)

    def _tiles(self) -> list[tuple[Box, TensorHandle]]:
        tiles = enumerate(self.layout.tiles)
        return [(box, self.tile(number, w)) for number, (box, owners) in tiles for w in owners]

    def _wait(self) -> None:
        owners = enumerate(self.layout.owners)
        moves.wait_for_all([self.tile(number, worker) for number, own in owners for worker in own])

    def _updated(self, start: Callable[[], TensorHandle]) -> TensorHandle:
        writers = self.form.crew.writers
        try:
            writers[get_ident()] = self
            return start()
        finally:
            writers.pop(get_ident(), None)
