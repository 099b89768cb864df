"""Saving sharded tensors as one file, of which each worker writes the boxes that it has."""

from __future__ import annotations

import collections
import contextlib
import json
import math
import secrets
from collections.abc import Mapping
from typing import Any

from farhand._files import jobs
from farhand._runtime.device import Device, TensorHandle
from farhand_core import dtypes
from farhand_core.errors import FarhandError
from farhand_core.ops import files as ops
from farhand_core.specs import Box

_CHUNK_BYTES = 4 << 20


def tiles_of(handle: TensorHandle) -> dict[Box, TensorHandle]:
    """Returns one copy of each tile, in C order."""
    tiles: dict[Box, TensorHandle] = {}
    for box, tile in handle._tiles():
        tiles.setdefault(box, tile)
    return tiles


def save(
    label: str, path: str, handles: Mapping[str, TensorHandle], home: Device, notes: dict[str, Any]
) -> None:
    """`home` begins and publishes the file."""
    if "zarr_format" in notes:
        chunks = {key: _chunk_shape(x) for key, x in handles.items()}
        tiles = {key: tiles_of(x.device._in_chunks(x, chunks[key])) for key, x in handles.items()}
        notes = notes | {"chunks": chunks}
    else:
        tiles = {key: tiles_of(x.device._in_runs(x)) for key, x in handles.items()}
    held: dict[Device, list[tuple[str, Box]]] = collections.defaultdict(list)
    for key, own in tiles.items():
        for box, tile in own.items():
            held[tile.device].append((key, box))
    token = secrets.randbits(62)
    members = {
        key: (x.shape, dtypes.name_of(x.dtype), list(tiles[key])) for key, x in handles.items()
    }
    contents = home._upload(jobs.as_json([members, notes]))
    try:
        places = json.loads(jobs.ask(ops.BEGIN_FILE, home, token, contents, path=path))
        writes = []
        for writer, own_boxes in held.items():
            for portion in jobs.portions(own_boxes, str):
                values = [tiles[key][box] for key, box in portion]
                boxes = tuple([(places[key], handles[key].shape, box) for key, box in portion])
                operands: list[Any] = [token, *values]
                nbytes = sum(x.spec.nbytes for x in values)
                attrs = {"path": path, "boxes": boxes}
                writes.append(jobs.Job(ops.WRITE_BOXES, writer, operands, attrs, nbytes))
        jobs.run(label, writes)
        jobs.ask(ops.PUBLISH_FILE, home, token, contents, path=path)
    except BaseException as error:
        # Each writer does it, behind its own writes. After Ctrl-C nobody waits for that.
        for writer in {home, *held}:
            with contextlib.suppress(FarhandError):
                done = jobs.start(ops.DISCARD_FILE, writer, [token], {"path": path})
                if isinstance(error, Exception):
                    done.wait()
        raise


def _chunk_shape(handle: TensorHandle) -> list[int]:
    """Returns the shape of the first tile, or an even part of that."""
    chunk = [max(1, stop - start) for start, stop in handle._tiles()[0][0]]
    for axis, size in enumerate(chunk):
        count = math.ceil(math.prod(chunk) * handle.dtype.itemsize / _CHUNK_BYTES)
        chunk[axis] = math.ceil(size / count)
    return chunk
