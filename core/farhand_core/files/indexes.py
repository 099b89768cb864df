"""A model in several files, whose `model.safetensors.index.json` says which has each tensor."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator

from farhand_core.dtypes import Array
from farhand_core.errors import CorruptFileError, InvalidArgumentError
from farhand_core.files.layouts import Advance, Reader, Region
from farhand_core.files.roots import Source, clean, naming
from farhand_core.specs import TensorSpec

_MAX_BYTES = 100_000_000


class IndexReader:
    """Opens a shard only when one of its tensors is asked for.

    Args:
        open_shard: Takes the path from the index's folder, and keeps the shard open.
    """

    is_checked = False

    def __init__(self, source: Source, open_shard: Callable[[str], Reader]) -> None:
        self._files = _weight_map(source)
        self._open_shard = open_shard
        self._shards: dict[str, tuple[Reader, set[str]]] = {}

    def keys(self) -> list[str]:
        return list(self._files)

    def spec(self, key: str) -> TensorSpec:
        with self._shard_of(key) as shard:
            return shard.spec(key)

    def read(self, key: str, region: Region, advance: Advance) -> Array:
        with self._shard_of(key) as shard:
            return shard.read(key, region, advance)

    @contextlib.contextmanager
    def _shard_of(self, key: str) -> Iterator[Reader]:
        name = self._files[key]
        with naming(name):
            if name not in self._shards:
                shard = self._open_shard(clean(name))
                self._shards[name] = shard, set(shard.keys())
            shard, keys = self._shards[name]
            if key not in keys:
                raise CorruptFileError(f"it has no tensor {key!r}, though the index says so")
            yield shard


def _weight_map(source: Source) -> dict[str, str]:
    if source.size > _MAX_BYTES:
        raise InvalidArgumentError("it is too large to be the index of a sharded model")
    text = source.read(0, source.size)
    try:
        index = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise CorruptFileError(f"it is not valid JSON: {error}") from None
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise InvalidArgumentError(
            "it is not the index of a sharded model, whose 'weight_map' names each tensor's file"
        )
    return files
