"""What an array program asks of a system, and the loop that checks and times it."""

from __future__ import annotations

import dataclasses
import functools
import gc
import hashlib
import inspect
import math
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.arrays import name_of
from benchmarks.peers.system import System
from benchmarks.timing import median_of

_CHECKSUMS = Path(__file__).parents[1] / "results" / "checksums"
_THIN_PRODUCTS = {name_of(name) for name in ("kmeans", "logistic", "cg", "svd")}


class Problem(NamedTuple):
    """A system splits the `large` inputs by rows, and keeps the `small` ones whole."""

    large: list[Any]
    small: list[Any]
    work: Callable[..., float]


@dataclasses.dataclass(frozen=True)
class Program:
    make: Callable[[Any, int], Problem]
    title: str
    tolerance: float

    def measure(self, trial: Any) -> float:
        shrink, system = round(trial.scale**-0.5), trial.system
        expected = self._expected(shrink)
        run = system.runner(self, shrink)

        def timed() -> float:
            gc.collect()
            system.settle()
            start = time.perf_counter()
            checksum = run()
            took = time.perf_counter() - start
            assert math.isclose(checksum, expected, rel_tol=self.tolerance), (
                f"the checksum is {checksum}, and NumPy's is {expected}"
            )
            return took

        return median_of(timed, trial.budget)

    def _expected(self, shrink: int) -> float:
        """Returns NumPy's checksum, which is kept for as long as the programs stay the same."""
        source = Path(inspect.getfile(self.make)).read_bytes() + np.__version__.encode()
        path = (
            _CHECKSUMS / f"{self.make.__name__}-{shrink}-{hashlib.sha256(source).hexdigest()[:16]}"
        )
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(repr(ArraySystem().runner(self, shrink)()))
        return float(path.read_text())


@functools.lru_cache(maxsize=1)
def _problem(program: Program, shrink: int) -> Problem:
    return program.make(np.random.default_rng(0), shrink)


class ArraySystem(System):
    """NumPy in this process. Other systems override what differs."""

    xp: Any = np

    def runner(self, program: Program, shrink: int) -> Callable[[], float]:
        """Puts a program's inputs in place. Returns a function that runs it."""
        large, small, work = _problem(program, shrink)
        inputs = [self.place(x, is_large=True) for x in large]
        return functools.partial(
            work, self, *inputs, *(self.place(x, is_large=False) for x in small)
        )

    def place(self, array: Any, *, is_large: bool) -> Any:
        return array

    def stage(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Marks a step whose results are kept, which a lazy system has to be told."""
        return step

    def read(self, scalar: Any) -> float:
        return float(scalar)

    def settle(self) -> None:
        """Waits, off the clock, until the inputs are there and the last run has left nothing."""


class LocalArrays(ArraySystem):
    def modes(self, work: str) -> Iterator[str]:
        yield "all cores"
        if work in _THIN_PRODUCTS:  # which more threads can slow down
            with threadpool_limits(1):
                yield "one core"


def with_names(module: Any, **names: Any) -> Any:
    """Returns a module's namespace, with some names replaced."""
    return types.SimpleNamespace(**vars(module) | names)
