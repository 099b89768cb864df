"""Plans that take a while are generators. Each `yield` lets time pass, and nothing else does."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from concurrent.futures import Future
from typing import TypeAlias, TypeVar

Result = TypeVar("Result")

Plan: TypeAlias = Generator[None, None, Result]


def result(future: Future[Result]) -> Plan[Result]:
    while not future.done():
        yield
    return future.result()


def results(futures: Iterable[Future[Result]]) -> Plan[list[Result]]:
    started = list(futures)
    while not all(future.done() for future in started):
        yield
    return [future.result() for future in started]


def advance(plan: Plan[None]) -> bool:
    """Takes a plan as far as it can go now, and tells whether there is more to it."""
    return next(plan, False) is None
