"""Whole array programs, each written once and run unchanged on every system.

| Module | What it holds |
|---|---|
| `programs` | The programs and their inputs |
| `system` | What they ask of a system, and the loop that checks and times them |
| `farhand`, `dask`, `dtensor`, `jax` | The systems. The last two are `ranks` |
"""

LARGE = (
    "stencil",
    "pricing",
    "kmeans",
    "logistic",
    "cg",
    "matmul",
    "svd",
    "sort",
    "fft2",
    "transpose",
)
IN_PLACE = ("jacobi", "heat")


def name_of(program: str) -> str:
    """Returns the name of a program's workload."""
    return f"array-{program}"
