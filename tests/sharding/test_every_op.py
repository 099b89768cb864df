"""Every op that has labels gives on a mesh what it gives on one device, in any layout."""

import numpy as np
import pytest

import farhand as fh
from farhand_core.ops.base.registry import OPS, Effects
from tests.core.axis_rules.calls import Held, calls_by_op
from tests.sharding.support import any_mesh, anyhow, check

# Their signs, or their orders, are free.
FREE = {"qr", "svd", "eig", "eigh", "eigvals"}


def run(name, operands, attrs, place):
    """Returns the results, and then the new value of each variable."""
    given = [place(np.array(x)) if isinstance(x, np.ndarray) else x for x in operands]
    variables = {n: fh.Variable(given[n]) for n, x in enumerate(operands) if type(x) is Held}
    for number, variable in variables.items():  # an optimiser's state lies as its variable does
        if number and 0 in variables:
            state = variables[0]._slot(str(number), variable.dtype, scalar=not variable.ndim)
            variables[number] = state.assign(variable)
        given[number] = fh.Tensor(variables[number]._cell)
    results = fh.apply_op(name, *given, **attrs)
    return [
        *(results if isinstance(results, tuple) else [results]),
        *(v + 0 for v in variables.values()),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_every_labelled_op(session, seed):
    rng = np.random.default_rng(seed)
    meshes = [any_mesh(session, rng) for _ in range(8)]
    for name, calls in calls_by_op(seeds=[seed]).items():
        if name in FREE or Effects.COLLECTIVE in OPS[name].effects:
            continue
        for operands, attrs in calls:
            print(name, [np.shape(x) for x in operands], attrs)
            expected = run(name, operands, attrs, fh.asarray)
            with meshes[rng.integers(8)] as mesh:
                found = run(name, operands, attrs, lambda x: anyhow(mesh, x, rng))
            for got, one in zip(found, expected, strict=True):
                check(got, one.numpy(), rtol=1e-5, atol=1e-6)
