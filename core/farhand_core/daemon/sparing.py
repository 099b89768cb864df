"""Logs of what others can make happen as often as they like."""

from __future__ import annotations

import logging
import threading
import time


class Sparing(logging.Filter):
    """Passes a burst of records, and then a few each second. The next one counts those left out."""

    def __init__(self, burst: int, per_second: float) -> None:
        super().__init__()
        self._burst = burst
        self._per_second = per_second
        self._lock = threading.Lock()
        self._allowance = float(burst)
        self._last = time.monotonic()
        self._left_out = 0

    def filter(self, record: logging.LogRecord) -> bool:
        with self._lock:
            last, self._last = self._last, time.monotonic()
            earned = (self._last - last) * self._per_second
            self._allowance = min(self._burst, self._allowance + earned)
            if self._allowance < 1:
                self._left_out += 1
                return False
            self._allowance -= 1
            left_out, self._left_out = self._left_out, 0
        if left_out:
            record.msg = f"{record.msg} ({left_out} earlier lines were left out)"
        return True


def sparing_logger(name: str, burst: int, per_second: float) -> logging.Logger:
    logger = logging.getLogger(name)
    logger.addFilter(Sparing(burst, per_second))
    return logger


refusals = sparing_logger("farhand.refusals", burst=10, per_second=0.2)
