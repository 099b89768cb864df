"""Our locks stand in for the built-in ones."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from farhand_core.mutexes import Lock, RLock


@pytest.mark.parametrize("kind", [Lock, RLock])
def test_an_exit_stack_takes_and_releases_one(kind):
    lock = kind()
    with ThreadPoolExecutor(1) as other:
        with contextlib.ExitStack() as stack:
            stack.enter_context(lock)
            assert not other.submit(lock.acquire, False).result()
        assert other.submit(lock.acquire, False).result()
