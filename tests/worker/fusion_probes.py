"""A plugin with ops that tell what a worker has fused, and how it has laid a tensor out."""

import farhand as fh
from farhand_core.graphs.fused import Fused
from farhand_core.ops.base.sweeps import Sweep
from farhand_server.execution.backlog import Backlog

_sweeps = []
_decoded = []
_run, _group = Fused.run, Backlog._group


def _noted(fused, *args):
    arrays = _run(fused, *args)
    if arrays is not None:
        _sweeps.append(len(fused._calls))
    return arrays


def _counted(*args):
    _decoded.append(None)
    return _group(*args)


def _take_sweeps(xp):
    sizes = (_sweeps + [0] * 256)[:256]
    _sweeps.clear()
    return xp.asarray(sizes)


def _strides(xp, x):
    return xp.asarray(
        [step * (size > 1) for step, size in zip(x.strides, x.shape, strict=True)], int
    )


def _break_next_sweep(xp):
    def broken(*args):
        Sweep.run = run
        run(*args)
        raise MemoryError("the system has no more")

    run, Sweep.run = Sweep.run, broken
    return xp.int64(0)


def sweeps():
    """Returns how many ops each sweep since the last call has had."""
    return [size for size in fh.apply_op("take_sweeps").numpy().tolist() if size]


Fused.run, Backlog._group = _noted, _counted
fh.register_op("break_next_sweep", lambda: fh.TensorSpec((), "int64"), _break_next_sweep)
fh.register_op("decoded", lambda: fh.TensorSpec((), "int64"), lambda xp: xp.int64(len(_decoded)))
fh.register_op("take_sweeps", lambda: fh.TensorSpec([256], "int64"), _take_sweeps)
fh.register_op("strides", lambda x: fh.TensorSpec([x.ndim], "int64"), _strides)
