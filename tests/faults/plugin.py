"""Ops that let a test hold a worker still, or count what it ran. Workers load this as a plugin."""

import collections
import ctypes
import math
import time
from pathlib import Path

from farhand_core.net import tls_stream
from farhand_core.ops.base.registry import Effects, OpDef, register
from farhand_core.specs import TensorSpec

_tallies = collections.Counter()

# A lane that decrypts slowly gives way to gRPC. Load must not decide the way that bytes take.
tls_stream._SLOW_RECORD_SECONDS = math.inf


def hold_gil(seconds):
    """Sleeps as a kernel in C might compute: without letting any other Python thread run."""
    ctypes.PyDLL(None).poll(None, 0, int(seconds * 1000))


def _gate(xp, x, *, folder):
    Path(folder, "reached").touch()
    while not Path(folder, "open").exists():
        time.sleep(0.005)
    return x.copy()


def _hog(xp, x, *, seconds):
    hold_gil(seconds)
    return x.copy()


def _tally(xp, expected, *, name):
    """Counts its calls, and fails from the first that is repeated, skipped or out of order."""
    if _tallies[name] != expected:
        _tallies[name] = -1
        raise ValueError(f"call {expected} is out of turn")
    _tallies[name] += 1
    return xp.asarray(_tallies[name], "int64")


def _quit(xp, x):
    raise SystemExit


def _same(x, **attrs):
    return x


register(OpDef(name="gate", infer=_same, kernel=_gate, effects=Effects.CUSTOM))
register(OpDef(name="hog", infer=_same, kernel=_hog, effects=Effects.CUSTOM))
register(OpDef(name="quit", infer=_same, kernel=_quit, effects=Effects.CUSTOM))
register(
    OpDef(
        name="tally",
        infer=lambda *_, name: TensorSpec((), "int64"),
        kernel=_tally,
        effects=Effects.CUSTOM,
    )
)
