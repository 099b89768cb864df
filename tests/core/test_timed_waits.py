"""Timed waits on a queue."""

import queue
import threading

import pytest

from farhand_core.net.waits import get_within


def test_a_wait_ends_though_its_time_was_over_before_it_began():
    # A bare `get` soon waits for ever here, before Python 3.13.
    current = [queue.SimpleQueue()]
    rescue = threading.Timer(30, lambda: current[0].put("stuck"))
    rescue.start()
    try:
        for _ in range(3000):
            current[0] = queue.SimpleQueue()
            with pytest.raises(queue.Empty):
                get_within(current[0], 1e-9)
    finally:
        rescue.cancel()
        rescue.join()
