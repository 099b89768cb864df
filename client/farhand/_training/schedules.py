"""Learning rates as functions of the step's number. They have no state to save."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from farhand._base.conversion import to_int
from farhand._tensor.arguments import to_float
from farhand_core.errors import InvalidArgumentError

Schedule: TypeAlias = Callable[[int], float]


def cosine_schedule(peak: float, steps: int, *, warmup: int = 0, final: float = 0.0) -> Schedule:
    """Rises to `peak` in `warmup` steps, and falls along half a cosine to `final` at `steps`."""
    return _between(peak, final, steps, warmup, lambda done: (1 + math.cos(math.pi * done)) / 2)


def linear_schedule(peak: float, steps: int, *, warmup: int = 0, final: float = 0.0) -> Schedule:
    """Rises to `peak` in `warmup` steps, and falls in a straight line to `final` at `steps`."""
    return _between(peak, final, steps, warmup, lambda done: 1 - done)


def exponential_schedule(
    peak: float, factor: float, every: int, *, warmup: int = 0, staircase: bool = False
) -> Schedule:
    """Rises to `peak` in `warmup` steps, and then shrinks by `factor` in `every` so many.

    With `staircase` it does that at once, and otherwise a little at each step.
    """
    peak, factor, every = _rate(peak, "peak"), to_float(factor, "factor"), to_int(every, "every")
    if not 0 < factor <= 1 or every < 1:
        raise InvalidArgumentError(
            f"factor must be above 0 and at most 1, and every at least 1, not {factor} and {every}"
        )
    return _warmed(
        peak, warmup, lambda n: peak * factor ** (n // every if staircase else n / every)
    )


def _between(
    peak: float, final: float, steps: int, warmup: int, share: Callable[[float], float]
) -> Schedule:
    peak, final = _rate(peak, "peak"), _rate(final, "final")
    if (length := to_int(steps, "steps") - to_int(warmup, "warmup")) < 1:
        raise InvalidArgumentError(f"steps counts the warmup too, so it must be over {warmup}")
    return _warmed(peak, warmup, lambda n: final + (peak - final) * share(min(n / length, 1)))


def _warmed(peak: float, warmup: int, afterwards: Schedule) -> Schedule:
    if (warmup := to_int(warmup, "warmup")) < 0:
        raise InvalidArgumentError(f"warmup can't be negative: {warmup}")

    def rate(step: int) -> float:
        if (step := to_int(step, "the step")) < 0:
            raise InvalidArgumentError(f"steps are counted from 0, so there is no step {step}")
        return peak * (step + 1) / (warmup + 1) if step < warmup else afterwards(step - warmup)

    return rate


def _rate(value: float, name: str) -> float:
    if not 0 <= (value := to_float(value, name)) < math.inf:
        raise InvalidArgumentError(f"{name} must be at least 0 and finite, not {value}")
    return value
