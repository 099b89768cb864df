"""What an array's `flat` and `flags` give."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from farhand._base import late
from farhand._tensor.layouts import is_contiguous
from farhand_core.dtypes import Array


class Flat:
    """A tensor as if it had one axis. Reading gives a copy, and writing reaches the tensor."""

    def __init__(self, base: Any) -> None:
        self.base = base

    def __len__(self) -> int:
        return int(self.base.size)

    def __iter__(self) -> Iterator[Any]:
        yield from self.base.reshape(-1)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.base.reshape(-1), dtype, copy=copy)

    def __getitem__(self, key: Any) -> Any:
        return self.base.reshape(-1)[key].copy()

    def __setitem__(self, key: Any, values: Any) -> None:
        x = self.base
        flat = (x if is_contiguous(x) else x.copy()).reshape(-1)
        if np.ndim(values):  # they repeat as often as it takes
            values = late.xp.asarray(values, x.dtype, device=x.device)
            if not values.size:
                return
            values = late.xp.numpy.resize(values, flat[key].shape)
        flat[key] = values
        if flat._root is not x._root:
            x[...] = flat.reshape(x.shape)


@dataclass(frozen=True)
class Flags:
    """How NumPy would lay out a tensor, and whether it takes writes. None of these can be set."""

    c_contiguous: bool
    f_contiguous: bool
    owndata: bool
    writeable: bool

    @property
    def contiguous(self) -> bool:
        """The same as `c_contiguous`."""
        return self.c_contiguous

    @property
    def fnc(self) -> bool:
        """Whether the layout is Fortran's, and not also C's."""
        return self.f_contiguous and not self.c_contiguous

    def __getitem__(self, name: str) -> bool:
        short = {"C": "C_CONTIGUOUS", "F": "F_CONTIGUOUS", "O": "OWNDATA", "W": "WRITEABLE"}
        if not hasattr(self, attribute := short.get(name, name).lower()):
            raise KeyError(name)
        return bool(getattr(self, attribute))
