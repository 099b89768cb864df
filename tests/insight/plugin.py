"""Ops that take a known time, fail with a given text, or make a view. It is a workers' plugin."""

import time

from farhand_core.ops.base.registry import Effects, OpDef, register
from farhand_core.specs import TensorSpec


def _nap(xp, x, *, seconds):
    time.sleep(seconds)
    return x.copy()


def _complain(xp, x, *, text):
    raise ValueError(text)


register(
    OpDef(
        name="alias",
        infer=lambda x, count: TensorSpec((count,), x.dtype),
        kernel=lambda xp, x, count: x.reshape(-1)[:count],
        aliases=True,
        effects=Effects.CUSTOM,
    )
)
register(OpDef(name="nap", infer=lambda x, **attrs: x, kernel=_nap, effects=Effects.CUSTOM))
register(
    OpDef(name="complain", infer=lambda x, **attrs: x, kernel=_complain, effects=Effects.CUSTOM)
)
