"""pandas takes a key that it doesn't know for a function. Masks need only `Tensor._typ`."""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand._libraries.hooks import for_tensors


@for_tensors("pandas.core.groupby.grouper._convert_grouper", "axis grouper", "grouper")
def _group_by(theirs: Any, index: Any, key: Any) -> Any:
    return theirs(index, np.array(key))
