"""The workers of a mesh, and the layouts that tensors get there when nothing else decides."""

from __future__ import annotations

import math
from collections.abc import Sequence

from farhand._remote.device import RemoteDevice
from farhand._sharding.grids import Grid, Names
from farhand._sharding.layouts import Layout, even_edges
from farhand._sharding.tails import Tails
from farhand_core.specs import TensorSpec

MIN_SHARD_BYTES = 1 << 20

_TILES_TO_A_LIMIT = 16  # an op's operands and results must fit in memory together
_FEWEST_ROWS = 32  # in a tile of a wide matrix
_LOPSIDED = 1.5  # times a fair share


class Crew:
    """A worker is named by its place in `devices`.

    Attributes:
        tile_bytes: Tiles are cut down to this, so that spilling can page through a large tensor.
        writers: By thread, the handle whose next op is an update of it.
    """

    def __init__(self, devices: Sequence[RemoteDevice], grid: Grid, min_shard_bytes: int) -> None:
        self.grid = grid
        self.devices = tuple(devices)
        self.workers = tuple(range(len(devices)))
        self.min_shard_bytes = min_shard_bytes
        limits = [d._link.info.devices[d._number].memory_limit for d in devices]
        self.tile_bytes = min(filter(None, limits), default=math.inf) / _TILES_TO_A_LIMIT
        self.writers: dict[int, object] = {}
        self.tails = Tails()

    def is_large(self, spec: TensorSpec) -> bool:
        """Tells whether a new tensor is split, as opposed to replicated."""
        return spec.size > 1 and spec.nbytes >= self.min_shard_bytes

    def tile_size(self, spec: TensorSpec) -> float:
        return self.tile_bytes / spec.dtype.itemsize

    def replicated(self, spec: TensorSpec) -> Layout:
        return Layout.uncut(spec.shape, self.workers)

    def split(self, spec: TensorSpec, axis: int) -> Layout:
        """Returns even shares of an axis, each in as many tiles as its size calls for."""
        edges = even_edges(0, spec.shape[axis], len(self.workers))
        return self.fitted(spec, Layout.along(spec.shape, axis, edges, self.workers), axis)

    def fitted(self, spec: TensorSpec, layout: Layout, axis: int = 0) -> Layout:
        """Cuts tiles that are too large along `axis`, or where that is too short, along others."""
        if spec.nbytes > self.tile_bytes:
            for each in (axis, *range(spec.ndim)):
                layout = layout.subdivided(each, self.tile_size(spec))
        return layout

    def layout_for(self, spec: TensorSpec) -> Layout:
        """Returns the layout of a new tensor."""
        if not self.is_large(spec):
            return self.replicated(spec)
        axis = self.long_axis(spec, range(spec.ndim))
        # In tiles of a few rows, `x @ x.T` would pair every tile with every other.
        if spec.ndim == 2 and spec.shape[1] * spec.dtype.itemsize * _FEWEST_ROWS > self.tile_bytes:
            is_paged = spec.nbytes > self.tile_bytes * len(self.workers)
            axis = 1 if is_paged and spec.shape[1] > spec.shape[0] else axis
        return self.split(spec, axis)

    def named(self, spec: TensorSpec, names: Names) -> Layout:
        """Returns the layout that `Mesh.shard` gives."""
        layout = self.grid.layout(spec.shape, self.grid.checked(names, spec.shape))
        return self.fitted(spec, layout, layout.cut_axes[0]) if layout.cut_axes else layout

    def long_axis(self, spec: TensorSpec, axes: Sequence[int]) -> int:
        """Returns the first of `axes` that gives all workers a fair share, or else the longest."""
        count = len(self.workers)
        slack = 1.25 if spec.nbytes >= MIN_SHARD_BYTES else math.inf
        for axis in axes:
            size = spec.shape[axis]
            if size >= max(count, 2) and math.ceil(size / count) * count <= slack * size:
                return axis
        return max(axes, key=spec.shape.__getitem__)

    def is_lopsided(self, spec: TensorSpec, layout: Layout) -> bool:
        """Tells whether a worker has well over what it would have of a new tensor."""
        fair = max(self.layout_for(spec).loads.values())
        return max(layout.loads.values()) > _LOPSIDED * fair
