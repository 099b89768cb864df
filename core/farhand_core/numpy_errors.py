"""The two errors that derive from NumPy's. They are apart so that a coordinator needs no NumPy."""

from __future__ import annotations

import numpy as np

from farhand_core.errors import FarhandError, register


class AxisError(FarhandError, np.exceptions.AxisError):
    """An axis that the tensor doesn't have. Both a `ValueError` and an `IndexError`."""


class LinAlgError(FarhandError, np.linalg.LinAlgError):
    """A matrix that is singular, not positive definite or otherwise unfit."""


register(AxisError, standing_for=np.exceptions.AxisError)
register(LinAlgError, standing_for=np.linalg.LinAlgError)
