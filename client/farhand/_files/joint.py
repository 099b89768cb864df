"""Saving sharded tensors as one file, of which each worker writes the boxes that it has."""

from __future__ import annotations

import collections
import contextlib
import json
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from farhand._files import jobs
from farhand._runtime.device import Device, TensorHandle
from farhand_core import dtypes
from farhand_core.errors import FarhandError
from farhand_core.ops import files as ops
from farhand_core.specs import Box


def tiles_of(handle: TensorHandle) -> dict[Box, TensorHandle]:
    """Returns one copy of each tile, in C order."""
    tiles: dict[Box, TensorHandle] = {}
    for box, tile in handle._tiles():
        tiles.setdefault(box, tile)
    return tiles


def save(label: str, path: str, handles: Mapping[str, TensorHandle]) -> None:
    tiles = {key: tiles_of(x.device._in_runs(x)) for key, x in handles.items()}
    held: dict[Device, list[tuple[str, Box]]] = collections.defaultdict(list)
    for key, own in tiles.items():
        for box, tile in own.items():
            held[tile.device].append((key, box))
    home, token = next(iter(held)), secrets.randbits(62)
    members = {
        key: (x.shape, dtypes.name_of(x.dtype), list(tiles[key])) for key, x in handles.items()
    }
    contents = home._upload(np.frombuffer(json.dumps(members).encode(), np.uint8))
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
        for writer in held:
            with contextlib.suppress(FarhandError):
                done = jobs.start(ops.DISCARD_FILE, writer, [token], {"path": path})
                if isinstance(error, Exception):
                    done.wait()
        raise
