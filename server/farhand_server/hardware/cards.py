"""The cards that CuPy can use."""

from __future__ import annotations

import importlib.util
import logging
import os
from pathlib import Path

from farhand_core.ops.base.registry import Namespace
from farhand_server.hardware.cupy_arrays import CupyArrays

log = logging.getLogger("farhand.worker")

_TENSOR_SHARE = 0.9  # the rest is for kernels' temporaries and CUDA's libraries
_OLDEST_CUPY = 14
_NO_DEVICE = 100  # cudaErrorNoDevice


def discover() -> list[tuple[Namespace, int]]:
    """Returns each card's array module and memory limit. It warns of a CuPy that doesn't work."""
    if (spec := importlib.util.find_spec("cupy")) is None:
        return []
    _settle_kernel_cache(os.path.dirname(spec.origin or os.__file__))
    try:
        import cupy

        limits = _limits(cupy)
    except Exception as error:
        if getattr(error, "status", None) == _NO_DEVICE:
            log.info("CuPy is installed, but finds no card")
        else:
            log.warning("this worker offers no GPU, since CuPy is installed but fails: %s", error)
        return []
    xp = CupyArrays(cupy)
    return [(xp, limit) for limit in limits]


def _limits(cupy: Namespace) -> list[int]:
    """Returns what tensors may fill on each card, within the limit that CuPy's pool keeps to."""
    if int(cupy.__version__.partition(".")[0]) < _OLDEST_CUPY:
        raise ImportError(f"it is version {cupy.__version__}, not {_OLDEST_CUPY} or newer")
    cards = map(cupy.cuda.runtime.getDeviceProperties, range(cupy.cuda.runtime.getDeviceCount()))
    return [int(_TENSOR_SHARE * _allowed(card["totalGlobalMem"])) for card in cards]


def _allowed(size: int) -> float:
    given = os.environ.get("CUPY_GPU_MEMORY_LIMIT", "100%")
    limit = size * float(given[:-1]) / 100 if given.endswith("%") else int(given)
    return min(limit or size, size)


def _settle_kernel_cache(existing_folder: str) -> None:
    """Keeps compiled kernels in memory where CuPy's folder for them can't be written."""
    folder = Path(os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache"))
    nearest = next(filter(os.path.exists, [folder, *folder.absolute().parents]))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK)):
        # It makes the folder on import, even if it will never use it.
        os.environ.update(CUPY_CACHE_IN_MEMORY="1", CUPY_CACHE_DIR=existing_folder)
