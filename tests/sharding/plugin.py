"""Custom ops that the workers of these tests load."""

import farhand as fh


def _picky(xp, x):
    if (x == 13).any():
        raise ValueError("13 is unlucky")
    return x + 0


picky = fh.register_op("picky", lambda x: x, _picky, axes="...->...")
opaque = fh.register_op("opaque", lambda x: x, lambda xp, x: x - x.mean())
widest = fh.register_op(
    "widest",
    lambda x: fh.TensorSpec((), x.dtype),
    lambda xp, x: (x.max(axis=1) - x.min(axis=1)).max(),
    axes="i_->",
    combine="max",
)
