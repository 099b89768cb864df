"""Farhand with its default settings, and no hint of a layout."""

from __future__ import annotations

from typing import Any

import farhand as fh
from benchmarks.arrays.system import ArraySystem
from benchmarks.peers.system import W0


class OneWorker(ArraySystem):
    """It has every core."""

    xp = fh

    def start(self) -> None:
        self._connect(fh.LocalCluster(1))
        self.cleanup.enter_context(fh.device(W0))

    def place(self, array: Any, *, is_large: bool) -> fh.Tensor:
        return fh.asarray(array)

    def settle(self) -> None:
        self._session.sync()

    def _connect(self, cluster: fh.LocalCluster) -> None:
        self._session = self.cleanup.enter_context(fh.connect(self.cleanup.enter_context(cluster)))


class TwoWorkers(OneWorker):
    def start(self) -> None:
        self._connect(fh.LocalCluster(2, threads=1))
        self.cleanup.enter_context(fh.Mesh(self._session.devices()))
