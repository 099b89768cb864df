"""xarray's datasets, from files and to them. xarray itself decides what the CF attributes mean."""

from __future__ import annotations

import collections
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing

from farhand._files import jobs
from farhand._files.lazy import Fetched, Part, Stored, Unread
from farhand._runtime.device import Device
from farhand._tensor.tensor import Tensor
from farhand_core.errors import InvalidArgumentError
from farhand_core.files.packing import pack, pack_all, unpack, unpack_all
from farhand_core.ops import files as ops

_EAGER_BYTES = 16 << 20
_AT_ONCE = 64  # files that one op describes


def opened(
    paths: Sequence[str],
    target: Device,
    group: str,
    dropped: tuple[str, ...],
    concat_dim: str | None,
    decoding: dict[str, Any],
) -> Any:
    host = jobs.first_host(target)
    with jobs.outside_scopes("open_dataset"):
        paths = list(itertools.chain(*jobs.ask_json(ops.MATCH_FILES, host, paths)))
        catalogs = []
        for start in range(0, len(paths), _AT_ONCE):
            some = paths[start : start + _AT_ONCE]
            catalogs += jobs.ask_json(ops.CATALOG_FILES, host, some, group=group, dropped=dropped)
    datasets = [
        _decoded(*pair, target, host, decoding) for pair in zip(paths, catalogs, strict=True)
    ]
    if len(datasets) == 1 and concat_dim is None:
        return datasets[0]
    alike = collections.defaultdict(list)
    for dataset in datasets:
        alike[frozenset(dataset.data_vars)].append(dataset)
    joined = [_joined(series, concat_dim) for series in alike.values()]
    return xr.merge(joined, compat="no_conflicts", join="outer", combine_attrs="override")


def encoded(data: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the arrays to save of a dataset or a data array, and the notes that go with them."""
    if isinstance(data, xr.DataArray):
        if data.name is None:
            raise InvalidArgumentError("save: a DataArray needs a name. Give it one with .rename")
        data = data.to_dataset()
    variables, attributes = xr.conventions.encode_dataset_coordinates(data)
    held = {name: x for name, x in variables.items() if isinstance(x.data, Tensor)}
    for name, x in held.items():  # they are saved as they are, whatever packing they came in
        kept = {k: v for k, v in x.encoding.items() if k in xr.conventions.CF_RELATED_DATA}
        fill = {"_FillValue": x.dtype.type("nan")} if x.dtype.kind == "f" else {}
        held[name] = xr.Variable(x.dims, x.data, fill | kept | x.attrs)
    others = {name: x for name, x in variables.items() if name not in held}
    variables = variables | xr.conventions.cf_encoder(others, {})[0] | held
    texts = {name: pack(x.values) for name, x in variables.items() if x.dtype.kind in "OSTU"}
    notes = {
        "axes": {name: x.dims for name, x in variables.items()},
        "attributes": {name: pack_all(x.attrs) for name, x in variables.items()}
        | {"": pack_all(attributes)},
        "texts": texts,
    }
    return {name: x.data for name, x in variables.items() if name not in texts}, notes


def _decoded(
    path: str, catalog: dict[str, Any], target: Device, host: Device, decoding: dict[str, Any]
) -> Any:
    def stored(name: str, device: Device, dtype: Any, coding: dict[str, Any]) -> Stored:
        entry = catalog["variables"][name]
        shape, coding = tuple(entry["shape"]), pack_all(coding | {"dtype": np.dtype(dtype).name})
        part = Part(path, catalog["stamp"], entry["key"], shape, coding, (0,) * len(shape))
        return Stored(device, np.dtype(dtype), [part], tuple(map(range, shape)))

    raw = {}
    for name, entry in catalog["variables"].items():
        if "values" in entry:
            data = unpack(entry["values"])
        else:
            data = indexing.LazilyIndexedArray(Fetched(stored(name, host, entry["dtype"], {})))
        raw[name] = xr.Variable(entry["axes"], data, unpack_all(entry["attributes"]))
    dataset = xr.decode_cf(_Store(raw, unpack_all(catalog["attributes"])), **decoding)
    for name, x in dataset.variables.items():
        if name in dataset.data_vars and x.dtype.kind in "biufc" and raw[name].dtype.kind != "O":
            x._data = Unread(stored(name, target, x.dtype, _coding(raw[name].dtype, x)))
        elif x.nbytes <= _EAGER_BYTES:
            x.load()
    dataset.encoding["source"] = path
    return dataset


class _Store(xr.backends.AbstractDataStore):  # type: ignore[misc]
    def __init__(self, variables: dict[str, Any], attributes: dict[str, Any]) -> None:
        self._contents = variables, attributes

    def load(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._contents


def _coding(raw: np.dtype[Any], decoded: Any) -> dict[str, Any]:
    """xarray has moved the attributes that it would apply into `encoding`."""
    used = decoded.encoding
    coding = {
        name: np.asarray(used[name]).item() if np.ndim(used[name]) else used[name]
        for name in ("scale_factor", "add_offset")
        if name in used
    }
    fills = {
        name: used[name] for name in ("missing_value", "_FillValue") if used.get(name) is not None
    }
    kind = {("i", "true"): "u", ("u", "false"): "i"}.get((raw.kind, str(used.get("_Unsigned"))))
    if kind:
        coding["stored_as"] = f"{kind}{raw.itemsize}"
        if "_FillValue" in fills:
            fills["_FillValue"] = (
                np.asarray(fills["_FillValue"]).astype(raw).view(coding["stored_as"])
            )
    if decoded.dtype.kind in "fc":
        coding["missing"] = [x for fill in fills.values() for x in np.ravel(fill) if x == x]
    return coding


def _joined(series: list[Any], axis: str | None) -> Any:
    """Joins datasets that have the same variables, if it can be done without reading those."""
    if axis is None:
        if len(series) == 1:
            return series[0]
        indexes = series[0].indexes
        differing = [
            name
            for name, index in indexes.items()
            if not all(index.equals(x.indexes.get(name)) for x in series)
        ]
        if not differing:
            raise InvalidArgumentError(
                "open_dataset: no coordinate tells the order of the files. "
                "Name the axis along which they follow each other with concat_dim="
            )
        if len(differing) > 1:
            return xr.combine_by_coords(
                series,
                data_vars="minimal",
                coords="minimal",
                compat="equals",
                join="outer",
                combine_attrs="override",
            )
        axis = differing[0]
        series = _ordered(series, axis)
    first = series[0]
    names = [
        name for name in first.data_vars if _line_up([x.variables[name] for x in series], axis)
    ]
    is_new = axis not in first.dims
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        rest = [x.drop_vars(names) for x in series]
        joined = xr.concat(
            rest,
            axis,
            data_vars="all" if is_new else "minimal",
            coords="minimal",
            compat="equals",
            join="exact",
        )
    for name in names:
        x = first.variables[name]
        stored = _end_to_end(
            [each.variables[name]._data.stored for each in series], x.dims.index(axis)
        )
        joined[name] = xr.Variable(x.dims, Unread(stored), x.attrs, x.encoding)
    return joined


def _ordered(series: list[Any], axis: str) -> list[Any]:
    series = [x for x in series if x.sizes[axis]]
    falls = any(x.indexes[axis][0] > x.indexes[axis][-1] for x in series)
    series.sort(key=lambda x: x.indexes[axis][0], reverse=falls)
    for a, b in itertools.pairwise(series):
        last, following = a.indexes[axis][-1], b.indexes[axis][0]
        if last < following if falls else last > following:
            raise InvalidArgumentError(
                f"open_dataset: {a.encoding['source']!r} and {b.encoding['source']!r} overlap "
                f"along {axis!r}. With concat_dim={axis!r} they are joined as they are"
            )
    return series


def _line_up(variables: list[Any], axis: str) -> bool:
    outlines = {
        tuple([(name, name == axis or size) for name, size in x.sizes.items()]) for x in variables
    }
    are_unread = all(isinstance(x._data, Unread) for x in variables)
    return are_unread and len(outlines) == 1 and axis in variables[0].dims


def _end_to_end(series: list[Stored], axis: int) -> Stored:
    parts, end = [], 0
    for stored in series:
        (part,) = stored.parts
        parts.append(part._replace(origin=(*part.origin[:axis], end, *part.origin[axis + 1 :])))
        end += part.shape[axis]
    picks = (*series[0].picks[:axis], range(end), *series[0].picks[axis + 1 :])
    return Stored(series[0].device, np.result_type(*{x.dtype for x in series}), parts, picks)
