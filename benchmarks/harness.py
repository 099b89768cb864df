"""Timing, isolation and tables, for all the benchmarks."""

from __future__ import annotations

import importlib
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

W0 = "/job:worker/task:0"
W1 = "/job:worker/task:1"

_ISOLATED = "BENCHMARK_ISOLATED"


def median_seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """Returns the median time of `work`, after one run to warm up."""
    work()
    return statistics.median(seconds(work) for _ in range(repeats))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    result = work()
    elapsed = time.perf_counter() - start
    del result  # freeing it is not part of the work
    return elapsed


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def isolate() -> None:
    """Starts this program again in a network namespace that has only loopback.

    Some peers listen on every interface, with no authentication.
    """
    if os.environ.get(_ISOLATED):
        return
    unshare = ["unshare", "--net"] + ([] if os.geteuid() == 0 else ["--map-root-user"])
    prefix = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        sys.exit(
            "The peers open unauthenticated ports, and `unshare` and `ip` can't isolate them "
            f"here. On a network that you trust, set {_ISOLATED}=1 to run anyway."
        )
    os.environ[_ISOLATED] = "1"
    os.execvp("unshare", [*prefix, sys.executable, *sys.orig_argv[1:]])


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a top-level function in a new process. Arguments and result go as JSON.

    Each side of a comparison thus has the machine, and its interpreter, to itself.
    """
    module = sys.modules[function.__module__].__spec__
    assert module is not None, "run benchmarks with python -m"
    command = [
        sys.executable,
        "-m",
        __name__,
        module.name,
        function.__name__,
        json.dumps(arguments),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    if done.returncode:
        sys.exit(f"{module.name}.{function.__name__} failed:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def in_turns(*sides: Callable[[], dict[str, float]]) -> list[dict[str, float]]:
    """Returns each side's medians of three runs. They take turns, since a machine's pace drifts."""
    runs = [[side() for side in sides] for _ in range(3)]
    return [
        {name: statistics.median(run[name] for run in own) for name in own[0]}
        for own in zip(*runs, strict=True)
    ]


class Report:
    """A table of figures, each beside its reference and its target."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._rows: list[tuple[str, ...]] = []

    def add(
        self,
        work: str,
        ours: float,
        theirs: float | None = None,
        against: str = "",
        *,
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> None:
        """Adds a row. The target is for `ours / theirs`, or for `ours` with no reference."""
        ratio = ours if theirs is None else ours / theirs
        target = ""
        if at_least is not None:
            target = f">= {at_least:g}: {'met' if ratio >= at_least else 'MISSED'}"
        if at_most is not None:
            target = f"<= {at_most:g}: {'met' if ratio <= at_most else 'MISSED'}"
        cells = ("", "", "") if theirs is None else (_figure(theirs), against, f"{ratio:.2f}")
        self._rows.append((work, _figure(ours), *cells, target))

    def show(self) -> None:
        # Imported late, so that the processes whose start is timed don't pay for it.
        from rich import box
        from rich.console import Console
        from rich.table import Table

        columns = ("Work", "Farhand", "Reference", "Against", "Ratio", "Target")
        table = Table(*columns, title=self._title, box=box.MARKDOWN)
        for row in self._rows:
            table.add_row(*row)
        Console(width=140).print(table)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


if __name__ == "__main__":
    _, module_name, function_name, encoded = sys.argv
    called = getattr(importlib.import_module(module_name), function_name)
    print(json.dumps(called(*json.loads(encoded))))
