"""Functions that run in this process, since they call Python for each element or make text."""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand.numpy._client import in_client
from farhand.numpy._routing import on_fetched

apply_along_axis = on_fetched(np.apply_along_axis)
array2string = on_fetched(np.array2string)
array_repr = on_fetched(np.array_repr)
array_str = on_fetched(np.array_str)
save = on_fetched(np.save)
savetxt = on_fetched(np.savetxt)
savez = on_fetched(np.savez)
savez_compressed = on_fetched(np.savez_compressed)


class vectorize(np.vectorize):
    """NumPy's `vectorize`, which is given fetched values."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return in_client(super().__call__, args, kwargs)
