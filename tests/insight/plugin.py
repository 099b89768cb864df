"""Ops that take a known time, or fail with a given text. Workers load this as a plugin."""

import time

from farhand_core.ops.base.registry import Effects, OpDef, register


def _nap(xp, x, *, seconds):
    time.sleep(seconds)
    return x.copy()


def _complain(xp, x, *, text):
    raise ValueError(text)


register(OpDef(name="nap", infer=lambda x, **attrs: x, kernel=_nap, effects=Effects.CUSTOM))
register(
    OpDef(name="complain", infer=lambda x, **attrs: x, kernel=_complain, effects=Effects.CUSTOM)
)
