"""`dask.array` on two workers of one thread, as its experts would write each step."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import Client, wait

from benchmarks.arrays import name_of
from benchmarks.arrays.system import ArraySystem, with_names
from benchmarks.peers.dask import local_cluster


def _fft2(x: Any) -> Any:
    """Dask transforms only an axis that is in one chunk."""
    return da.fft.fft(da.fft.fft(x, axis=1).rechunk((-1, x.chunks[0])), axis=0)


def _jacobi(u: Any) -> Any:
    new = u.copy()
    new[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return new


# Dask has no sort, so one worker does it.
_IDIOMS: dict[str, Callable[[Any], Any]] = {
    "stencil": lambda u: u.map_overlap(_jacobi, depth={0: 1, 1: 0}, boundary="none", meta=u._meta),
    "sort": lambda x: x.rechunk(-1).map_blocks(np.sort, meta=x._meta),
}


class DaskArrays(ArraySystem):
    xp = with_names(da, astype=lambda x, dtype: x.astype(dtype), fft=with_names(da.fft, fft2=_fft2))

    def start(self) -> None:
        client = Client(self.cleanup.enter_context(local_cluster(2)))
        self._client = self.cleanup.enter_context(client)
        self._addresses = sorted(client.nthreads())

    def modes(self, work: str) -> Iterator[str]:
        for self._chunks in (2,) if work == name_of("small") else (2, 8):
            yield f"{self._chunks} chunks"

    def place(self, array: Any, *, is_large: bool) -> Any:
        bands = np.array_split(array, self._chunks if is_large else 1)
        parts = []
        for number, band in enumerate(bands):
            where = [self._addresses[2 * number // len(bands)]]
            future = self._client.scatter(band, workers=where, hash=False, direct=True)
            parts.append(da.from_delayed(future, band.shape, band.dtype))
        wait(whole := da.concatenate(parts).persist())
        return whole

    def stage(self, step: Callable[..., Any]) -> Callable[..., Any]:
        best = _IDIOMS.get(step.__qualname__.partition(".")[0], step)

        def persisted(*inputs: Any) -> Any:
            made = best(*inputs)
            results = list(made) if isinstance(made, tuple) else [made]
            if step.__name__ == "step":  # or a loop's state would be cut ever more finely
                for place, (old, new) in enumerate(zip(inputs, results, strict=False)):
                    results[place] = new.rechunk(old.chunks)
            kept = dask.persist(*results)
            return kept if isinstance(made, tuple) else kept[0]

        return persisted

    def read(self, scalar: Any) -> float:
        return float(scalar.compute())

    def settle(self) -> None:
        """Each run has the same keys, so the scheduler must have dropped the last one's results."""
        count = None
        while count != (count := self._client.run_on_scheduler(_task_count)):
            time.sleep(0.1)


def _task_count(dask_scheduler: Any) -> int:
    return len(dask_scheduler.tasks)
