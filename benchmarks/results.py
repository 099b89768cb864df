"""The raw figures, with the machine and the versions that gave them, kept as JSON."""

from __future__ import annotations

import contextlib
import datetime
import importlib.metadata
import json
import os
import platform
import re
import statistics
from pathlib import Path
from typing import Any

import psutil

from benchmarks.peers import PEERS
from benchmarks.workloads import WORKLOADS

# Figures by mode or by name, or else why there are none.
Outcome = dict[str, float] | str

_FORMAT = 1


class Results:
    """A cell for each workload and system. A cell that is measured anew replaces the saved one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._renewed: set[tuple[str, str]] = set()
        saved = json.loads(path.read_text()) if path.exists() else {}
        if saved.get("format") != _FORMAT:
            saved = {}
        self.machine: dict[str, Any] = saved.get("machine", {})
        self.versions: dict[str, str] = saved.get("versions", {})
        self._cells: dict[str, dict[str, Any]] = saved.get("cells", {})

    def add(self, name: str, peer: str, outcome: Outcome) -> None:
        """Adds one round's outcome, and saves."""
        if not self._renewed:
            self.machine, self.versions = _machine(), _versions()
        cells = self._cells.setdefault(name, {})
        if (name, peer) not in self._renewed:
            self._renewed.add((name, peer))
            now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
            cells[peer] = {"measured": now, "runs": {}, "failures": []}
        if isinstance(outcome, str):
            cells[peer]["failures"].append(outcome)
        else:
            for key, figure in outcome.items():
                cells[peer]["runs"].setdefault(key, []).append(figure)
        self._save()

    def figure(self, name: str, peer: str = "farhand", key: str | None = None) -> float | None:
        """Returns the median over rounds: of a check's `key`, or of a workload's best mode."""
        runs = self._cell(name, peer).get("runs", {})
        medians = {own: statistics.median(figures) for own, figures in runs.items()}
        if key is not None:
            return medians.get(key)
        best = max if WORKLOADS[name].more_is_better else min
        return best(medians.values(), default=None)

    def failure(self, name: str, peer: str) -> str | None:
        return next(iter(self._cell(name, peer).get("failures", [])), None)

    def span(self) -> tuple[str, str]:
        """Returns when the oldest and the newest cell were measured. Ratios need them close."""
        times = [cell["measured"] for cells in self._cells.values() for cell in cells.values()]
        return min(times), max(times)

    def _cell(self, name: str, peer: str) -> dict[str, Any]:
        return self._cells.get(name, {}).get(peer, {})

    def _save(self) -> None:
        everything = {
            "format": _FORMAT,
            "machine": self.machine,
            "versions": self.versions,
            "units": {name: WORKLOADS[name].unit for name in self._cells if name in WORKLOADS},
            "cells": self._cells,
        }
        draft = self._path.with_suffix(".draft")
        draft.write_text(json.dumps(everything, indent=1, ensure_ascii=False) + "\n", "utf-8")
        draft.replace(self._path)


def rounded(figure: float) -> str:
    """Writes three digits, which is more than a figure is good for."""
    figure = float(f"{figure:.3g}")
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:g}"


def _machine() -> dict[str, Any]:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": named[1] if named else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "system": platform.system(),
    }


def _versions() -> dict[str, str]:
    versions = {"Python": platform.python_version()}
    for peer in PEERS.values():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[peer.package] = importlib.metadata.version(peer.package)
    return versions
