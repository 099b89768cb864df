"""A matrix of four times a cluster's memory: made, standardised and multiplied by its transpose.

Dask does the same under the same limit.
"""

from __future__ import annotations

import importlib.util
from typing import Any

import numpy as np

import farhand as fh
from benchmarks.timing import Effort, seconds

WORKERS = 2
LIMIT = 384 << 20  # for each. Dask counts its own code too, and stalls with much less.
COLUMNS = 128
DASK_CHUNK = 16 << 20


def _in_one_line(x: Any) -> Any:
    """The difference is written out, since another op comes between it and the division."""
    return (x - x.mean(axis=0)) / x.std(axis=0)


def _statistics_first(x: Any) -> Any:
    mean, deviation = x.mean(axis=0), x.std(axis=0)
    return (x - mean) / deviation


# Dask makes the same graph of both.
SPELLINGS = {"in one line": _in_one_line, "statistics first": _statistics_first}


def _correlate(standardise: Any, random: Any, rows: int, **options: Any) -> None:
    x = standardise(random.random((rows, COLUMNS), **options))
    np.testing.assert_allclose(np.diag(np.asarray(x.T @ x)), rows)


def _on_farhand(standardise: Any, rows: int) -> float:
    with (
        fh.LocalCluster(WORKERS, threads=1, memory_limit=LIMIT) as cluster,
        fh.connect(cluster) as session,
        fh.Mesh(session.devices()),
    ):
        _correlate(standardise, fh.random.default_rng(0), 10_000)
        return seconds(_correlate, standardise, fh.random.default_rng(0), rows)


def _on_dask(rows: int) -> float:
    import dask.array
    from distributed import Client

    from benchmarks.peers.dask import local_cluster

    def run(rows: int) -> None:
        chunks = DASK_CHUNK // (8 * COLUMNS), COLUMNS
        _correlate(_in_one_line, dask.array.random.default_rng(0), rows, chunks=chunks)

    with local_cluster(WORKERS, LIMIT) as cluster, Client(cluster):
        run(10_000)
        return seconds(run, rows)


def measure(effort: Effort) -> dict[str, float]:
    rows = effort.sized(4 * WORKERS * LIMIT // (8 * COLUMNS))
    figures = {name: _on_farhand(spelling, rows) for name, spelling in SPELLINGS.items()}
    if importlib.util.find_spec("distributed"):
        figures["dask"] = _on_dask(rows)
    return figures
