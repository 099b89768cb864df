"""Collectives over ranks that share a device. tests/collectives has them across workers."""

from functools import partial

import numpy as np

from farhand import collectives

_rng = np.random.default_rng(7)

CALLS = {
    "all_reduce": [{"op": op} for op in ("sum", "mean", "min", "max", "product")],
    "all_gather": [{}, {"axis": -1}],
    "reduce_scatter": [{"op": op} for op in ("sum", "mean", "max", "product")] + [{"axis": 1}],
    "broadcast": [{}],
    "all_to_all": [{}, {"split_axis": 1}, {"concat_axis": -1}],
}


def _over_ranks(function, attrs):
    return lambda *ranks: function(list(ranks), **attrs)


CASES = {}
for name, calls in CALLS.items():
    function = getattr(collectives, name)
    CASES[name] = [(partial(function, **attrs), (_rng.normal(size=(4, 2)),)) for attrs in calls]
    CASES[f"{name}_group"] = [
        (_over_ranks(function, attrs), tuple(_rng.normal(size=(3, 4, 2)))) for attrs in calls
    ]
CASES["broadcast_group"].append(
    (_over_ranks(collectives.broadcast, {"root": 2}), tuple(_rng.normal(size=(3, 2))))
)
CASES["all_reduce_group"].append(
    (
        _over_ranks(collectives.all_reduce, {"op": "product"}),
        (np.array([0, 0, 1j]), np.array([0, 2 - 1j, 3]), np.array([1j, 2, 3 + 1j])),
    )
)
