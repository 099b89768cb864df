"""The check that a test leaves no tensor, and no unread error, in a session that others share."""

import contextlib
import gc

import pytest

from farhand._remote.ids import new_id
from tests.support import wait_until

FAILED = pytest.StashKey[bool]()
"""Is set on a test that has failed, whose traceback keeps its tensors alive."""


class Census:
    """Counts the workers' tensors, but only after work, since that takes longer than most tests."""

    def __init__(self, session):
        self.session = session
        self._devices = session.devices()
        self._take()

    @contextlib.contextmanager
    def checking(self, test):
        before = self._take() if self._is_stale() else self._count
        yield self.session
        if not self._is_stale():
            return
        self._take()
        if error := self.session._connections.take_unread():
            error.add_note("The test ended without reading this error.")
            raise error
        if self._count > before and not test.stash.get(FAILED, False):
            gc.collect()
            wait_until(lambda: self._take() <= before, 5, explain=lambda: "tensors leaked")

    def _take(self):
        self._count = sum(self.session.stats(device).live_tensors for device in self._devices)
        self._id = new_id()
        return self._count

    def _is_stale(self):
        """Each remote tensor and request takes an id."""
        last, self._id = self._id, new_id()
        return self._id != last + 1
