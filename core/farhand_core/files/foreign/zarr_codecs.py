"""Which of a Zarr array's codecs may run, and how much they may make."""

from __future__ import annotations

import asyncio
import dataclasses
import math
from typing import Any

import numpy as np
import zarr
from numcodecs.abc import Codec
from numcodecs.compat import ensure_contiguous_ndarray
from zarr.abc.codec import BytesBytesCodec
from zarr.codecs import ShardingCodec

from farhand_core.files.foreign import inflation
from farhand_core.files.foreign.members import check_chunk, unreadable

_COMPRESSORS = {*inflation.STREAMS, *inflation.SIZES}
_HARMLESS = {
    *("bytes", "transpose", "sharding_indexed", "vlen-utf8", "vlen-bytes"),
    *("adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"),
    *("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"),
    *("cast_value", "scale_offset"),
}
_SLACK = 1 << 20
_TEXT_BYTES = 256  # for each string of a chunk, whose lengths no header tells


class _Bounded2(Codec):  # type: ignore[misc]
    codec_id = "bounded"

    def __init__(self, codec: Any, limit: int) -> None:
        self._codec, self._limit = codec, limit

    def encode(self, buf: Any) -> Any:
        raise NotImplementedError

    def decode(self, buf: Any, out: Any = None) -> Any:
        data = ensure_contiguous_ndarray(buf).view(np.uint8).data
        plain = inflation.inflated(self._codec.codec_id, vars(self._codec), data, self._limit)
        return self._codec.decode(buf) if plain is None else plain


@dataclasses.dataclass(frozen=True)
class _Bounded3(BytesBytesCodec):  # type: ignore[misc]
    codec: Any
    limit: int
    is_fixed_size = False

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError

    async def _decode_single(self, chunk: Any, spec: Any) -> Any:
        name, options = _name(self.codec), self.codec.to_dict().get("configuration", {})
        data = chunk.as_numpy_array().view(np.uint8).data
        plain = await asyncio.to_thread(inflation.inflated, name, options, data, self.limit)
        if plain is None:
            return next(iter(await self.codec.decode([(chunk, spec)])))
        return spec.prototype.buffer.from_bytes(plain)


def guarded(key: str, array: Any) -> Any:
    """Returns the array with bounded codecs. It raises for others, of which pickle is one."""
    metadata = array.metadata
    count = math.prod(array.shards or array.chunks)
    check_chunk(key, math.prod(array.chunks) * array.dtype.itemsize)
    item_bytes = _TEXT_BYTES if array.dtype.kind in "OT" else max(8, array.dtype.itemsize)
    limit = count * item_bytes + _SLACK

    def bounded(codec: Any) -> Any:
        name = _name(codec)
        if name in _COMPRESSORS:
            return (_Bounded2 if metadata.zarr_format == 2 else _Bounded3)(codec, limit)
        if name not in _HARMLESS:
            raise refusal(key, name)
        if isinstance(codec, ShardingCodec):
            check_chunk(key, 16 * count // math.prod(codec.chunk_shape))  # its index
            return dataclasses.replace(codec, codecs=list(map(bounded, codec.codecs)))
        return codec

    if metadata.zarr_format == 2:
        filters = metadata.filters and list(map(bounded, metadata.filters))
        compressor = metadata.compressor and bounded(metadata.compressor)
        metadata = dataclasses.replace(metadata, filters=filters, compressor=compressor)
    else:
        metadata = dataclasses.replace(metadata, codecs=list(map(bounded, metadata.codecs)))
    return zarr.Array(zarr.AsyncArray(metadata, array.store_path))


def refusal(key: str, codec: str) -> Exception:
    why = "can run any code" if codec == "pickle" else "is not known to be safe"
    return unreadable(key, f"has the codec {codec!r}, which {why}, and is never used")


def _name(codec: Any) -> str:
    name: str = getattr(codec, "codec_id", None) or codec.to_dict()["name"]
    return name.removeprefix("numcodecs.")
