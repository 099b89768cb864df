"""Ops that harm the worker that runs them."""

import gc
import os

import farhand as fh
from farhand_server.hardware.disk import Disk
from farhand_server.recovery import executor
from farhand_server.recovery.history import History
from tests.faults import plugin  # noqa: F401

_check_room = Disk.check_room


def _set_disk(xp, x, *, is_full):
    def refuse(*arguments):
        raise OSError(28, "the disk is full")

    Disk.check_room = refuse if is_full else _check_room
    return x.copy()


def _set_journal_limit(xp, x, *, nbytes):
    executor._JOURNAL_BYTES = nbytes
    return x.copy()


def _remembered(xp, x):
    return xp.array(sum(len(each.records) for each in gc.get_objects() if type(each) is History))


def _same(x, **attrs):
    return x


crash = fh.register_op("crash", shape_rule=_same, kernel=lambda xp, x: os._exit(1))
set_disk = fh.register_op("set_disk", shape_rule=_same, kernel=_set_disk)
set_journal_limit = fh.register_op("set_journal_limit", _same, _set_journal_limit)
remembered = fh.register_op("remembered", lambda x: fh.TensorSpec((), "int64"), _remembered)
