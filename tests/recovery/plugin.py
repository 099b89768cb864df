"""Ops that harm the worker that runs them."""

import os

import farhand as fh
from farhand_server.hardware.disk import Disk
from tests.faults import plugin  # noqa: F401

_check_room = Disk.check_room


def _set_disk(xp, x, *, is_full):
    def refuse(*arguments):
        raise OSError(28, "the disk is full")

    Disk.check_room = refuse if is_full else _check_room
    return x.copy()


def _same(x, **attrs):
    return x


crash = fh.register_op("crash", shape_rule=_same, kernel=lambda xp, x: os._exit(1))
set_disk = fh.register_op("set_disk", shape_rule=_same, kernel=_set_disk)
