"""A save that stalls holds up no other, and spoils nothing when it goes on."""

import itertools
import os
import sys

import pytest

import farhand as fh
from farhand_core.files import folders, manifests

CALLS = {"write", "replace", "unlink", "listdir", "preadv"}


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(folders, "_LOCK_SECONDS", 0.001)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def stalled_at(number, action, meanwhile):
    """Runs `meanwhile` before a system call of `action`. Tells whether it made that many."""
    calls, ran = itertools.count(), []

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in CALLS and next(calls) == number:
            ran.append(meanwhile())

    sys.setprofile(watch)
    try:
        action()
    finally:
        sys.setprofile(None)
    return bool(ran)


@pytest.mark.parametrize("earlier", [0, 1])
def test_another_program_saves_at_each_point_of_a_save(tmp_path, monkeypatch, earlier):
    monkeypatch.chdir(tmp_path)
    fh.Checkpoint("first", fh.Variable(0.0)).save()  # or the stall could fall inside an import
    for number in itertools.count():
        # Two spellings of one folder, so that they don't take turns as threads would.
        slow = fh.Checkpoint(f"{number}", own := fh.Variable(1.0), keep=1)
        quick = fh.Checkpoint(folder := tmp_path / f"{number}", fh.Variable(2.0), keep=1)
        for _ in range(earlier):
            slow.save(0)
        if not stalled_at(number, lambda: slow.save(1), lambda: quick.save(2)):  # noqa: B023
            break
        assert [(slow.restore(step), float(own)) for step in (1, 2)] == [(1, 1), (2, 2)]
        assert len(os.listdir(folder)) == 3
    assert number > 8


def test_a_save_that_is_overtaken_each_time_gives_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    slow = fh.Checkpoint("run", fh.Variable(1.0))
    quick = fh.Checkpoint(tmp_path / "run", {"other": fh.Variable(2.0)}, keep=1)
    with_entry = manifests.with_entry

    def overtaken(entries, new):
        if "other" not in new.variables:
            quick.save()
        return with_entry(entries, new)

    monkeypatch.setattr(manifests, "with_entry", overtaken)
    with pytest.raises(OSError, match="another program is saving"):
        slow.save()
    assert quick.steps() == [quick.restore()]
