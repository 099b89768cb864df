"""Asking a server again after a failure that may pass, and no sooner than it wishes."""

from __future__ import annotations

import email.utils
import itertools
import re
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from farhand_core.errors import FarhandError, FileError

Result = TypeVar("Result")

_PAUSES = (0.1, 0.3, 0.9, 2.7)  # seconds between the attempts at one request
_LONGEST_WAIT = 600
_TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)


class Retrier:
    """Makes the requests to one server. When one is told to wait, so do those that follow."""

    def __init__(self) -> None:
        self._not_before = 0.0

    def __call__(self, request: Callable[[], Result]) -> Result:
        for attempt in itertools.count():
            while (wait := self._not_before - time.monotonic()) > 0:
                time.sleep(wait)
            try:
                return request()
            except Exception as error:
                cause = _cause(error)
                if isinstance(cause, FarhandError | FileNotFoundError):
                    raise cause from None
                if attempt == len(_PAUSES) or not is_transient(cause):
                    again = f", {attempt + 1} times" if attempt else ""
                    raise FileError(f"{describe(cause)}{again}") from None
                if (wait := _retry_after(cause)) > _LONGEST_WAIT:
                    raise FileError(f"{describe(cause)}, and asks to wait {wait:.0f} s") from None
            self._not_before = max(self._not_before, time.monotonic() + wait)
            time.sleep(_PAUSES[attempt])
        raise AssertionError("unreachable")


def status(error: BaseException | None) -> int | None:
    """Returns the HTTP status behind an error."""
    return _answer(error)[0]


def is_transient(error: Exception) -> bool:
    if code := status(error):
        return code in _TRANSIENT_STATUSES
    # By name, since each client library has classes of its own, and most are not imported.
    kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
    return any(word in kinds for word in ("Connection", "Timeout", "Payload"))


def describe(error: BaseException) -> str:
    """Says what went wrong without any URL, which may hold a secret of the worker's."""
    if code := _own_answer(error)[0]:
        return f"the server answered {code}"
    return re.sub(r"\w+://\S+", "the server", f"{type(error).__name__}: {error}")


def http_time(text: str | None) -> float | None:
    """Returns the time that a header such as `Date` tells, if it tells one."""
    parts = email.utils.parsedate_tz(text)
    return None if parts is None else email.utils.mktime_tz(parts)


def _cause(error: Exception) -> Exception:
    """fsspec reports many a failure to look up a file as a missing file. This finds which."""
    cause = error.__cause__
    if not isinstance(error, FileNotFoundError) or not isinstance(cause, Exception):
        return error
    return error if status(cause) in (404, 410) else cause


def _retry_after(error: Exception) -> float:
    """Returns the seconds for which the server asks to be left alone."""
    headers = {name.lower(): value for name, value in _answer(error)[1].items()}
    text = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return float(text)
    # A date is by the server's clock.
    return (http_time(text) or 0) - (http_time(headers.get("date")) or time.time())


def _answer(error: BaseException | None) -> tuple[int | None, Mapping[str, str]]:
    own = _own_answer(error)
    return own if own[0] or error is None else _own_answer(error.__cause__)


def _own_answer(error: BaseException | None) -> tuple[int | None, Mapping[str, str]]:
    """Returns the status and headers in an error of botocore's, httpx's, aiohttp's or the like."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        metadata = response.get("ResponseMetadata", {})
        return metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders", {})
    holder = error if response is None else response
    code = getattr(holder, "status_code", None) or getattr(holder, "status", None)
    return code if isinstance(code, int) else None, getattr(holder, "headers", None) or {}
