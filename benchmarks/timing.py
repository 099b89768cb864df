"""Timing by a budget of seconds, so that a slow system repeats less and doesn't hold up the run."""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class Effort:
    budget: float  # about how many seconds to spend on the repeats of one figure
    scale: float  # of the usual size

    def sized(self, usual: int) -> int:
        return max(1, round(usual * self.scale))


FULL = Effort(budget=1, scale=1)
QUICK = Effort(budget=0.05, scale=1 / 64)


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    result = work(*arguments)
    elapsed = time.perf_counter() - start
    del result  # freeing it is not part of the work
    return elapsed


def median_of(trial: Callable[[], float], budget: float) -> float:
    """Returns the median of the seconds that `trial` reports, over as many as fit in `budget`.

    The first trial only warms up, unless it is so slow that warmth is beside the point.
    """
    first = trial()
    if first > 4 * budget:
        return first
    end = time.perf_counter() + budget
    times = [trial()]
    while time.perf_counter() + times[-1] / 2 < end:
        times.append(trial())
    return statistics.median(times)


def median_seconds(work: Callable[[], object], budget: float) -> float:
    return median_of(lambda: seconds(work), budget)


def count_for(run: Callable[[int], object], duration: float) -> int:
    """Returns the count with which `run` takes about `duration` seconds."""
    run(1)
    count = 4
    # Small steps, since a short run is mostly the wait for its one read.
    while (took := seconds(run, count)) < duration / 2:
        count = round(count * min(8, duration / took))
    return max(1, round(count * duration / took))
