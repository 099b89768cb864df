"""The climate example's analysis of a Zarr store larger than a worker's limit, with xarray.

xarray on Dask does the same under the same limit. Each has a client process of its own, and the
time is from opening the store to having the maps.
"""

from __future__ import annotations

import importlib.util
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

import farhand as fh
from benchmarks.timing import Effort
from examples import climate_modes as example


def _analyse(root: str, anomalies: Callable[[], Any]) -> tuple[float, float, Any]:
    """Returns the seconds, this process's peak in MB once it has drawn, and the maps."""
    start = time.perf_counter()
    maps, series, shares = example.leading_modes(anomalies())
    maps = maps.copy(data=maps.to_numpy())
    took = time.perf_counter() - start
    example.draw(maps, series, shares, Path(root, "modes.png"))
    (peak,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return took, 1024 * int(peak) / 1e6, abs(maps.data)


def _on_farhand(root: str) -> tuple[float, float, Any]:
    options: Any = {"threads": 1, "memory_limit": example.MEMORY_LIMIT, "data_root": root}
    with (
        fh.LocalCluster(example.WORKERS, **options) as cluster,
        fh.connect(cluster, fetch_policy="explicit") as session,
        fh.Mesh(session.devices()),
    ):
        return _analyse(root, lambda: example.anomalies(fh.io.open_dataset("sst.zarr").sst))


def _on_dask(root: str) -> tuple[float, float, Any]:
    from distributed import Client

    from benchmarks.peers.dask import local_cluster

    def anomalies() -> Any:
        """Dask at its best. The example's own line would cut each chunk into single months."""
        sst = xr.open_zarr(Path(root, "sst.zarr"), chunks={"time": -1}, consolidated=False).sst
        return sst.map_blocks(example.anomalies, template=sst)

    with local_cluster(example.WORKERS, example.MEMORY_LIMIT) as cluster, Client(cluster):
        return _analyse(root, anomalies)


def _apart(work: Callable[[str], Any], root: str) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, root).result()


def measure(effort: Effort) -> dict[str, float]:
    bands = round(example.LATITUDES / example.BAND * effort.scale**0.5)
    with tempfile.TemporaryDirectory() as root:
        example.write_dataset(Path(root, "sst.zarr"), max(bands, 2) * example.BAND)
        took, peak, maps = _apart(_on_farhand, root)
        figures = {"farhand": took, "client": peak}
        if importlib.util.find_spec("distributed"):
            figures["dask"], _, theirs = _apart(_on_dask, root)
            np.testing.assert_allclose(maps, theirs, atol=1e-3)
    return figures
