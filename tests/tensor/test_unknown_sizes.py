"""Array functions on a tensor whose first size is unknown, as in a trace with a signature."""

import numpy as np
import pytest

import farhand as fh
from farhand._runtime.dispatch import execute
from farhand._runtime.scope import Scope, entered
from farhand_core.specs import SCALAR_SPECS
from tests.oracle import assert_same

VALUES = np.arange(30.0).reshape(5, 3, 2)


def with_unknown_rows(function):
    """Runs `function` with every op's result known only as far as its shape rule can tell."""

    def interpreter(op, operands, attrs, device, donate):
        specs = [SCALAR_SPECS.get(type(x)) or x.spec for x in operands]
        inferred = op.result_specs(specs, attrs)
        known = [x if type(x) in SCALAR_SPECS else fh.asarray(x.array).handle for x in operands]
        result = execute(op, known, attrs, device, False)
        assert inferred.admits(result.shape)
        result.spec = inferred
        return result

    x = fh.asarray(VALUES)
    x.handle.spec = fh.TensorSpec((None, 3, 2), fh.float64)
    with entered(Scope(None, None, interpreter)):
        result = function(fh, x)
        return result.shape, fh.asarray(result.handle.array)


def written(xp, x):
    x[1:-1, 0] = x[:-2, 1]
    x[-1][::2] += 1
    x[x > 20] = 0
    return x


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda xp, x: x[-1], (3, 2)),
        (lambda xp, x: x[1:, :2][::-2], (None, 2, 2)),
        (lambda xp, x: x[:3, [0, 0]], (None, 2, 2)),
        (lambda xp, x: x[[0, -1]], (2, 3, 2)),
        (lambda xp, x: x[x[:, 0, 0] > 9], (None, 3, 2)),
        (lambda xp, x: x.reshape(x.shape[0], -1), (None, 6)),
        (lambda xp, x: x.reshape(-1, 2), (None, 2)),
        (lambda xp, x: x.T.ravel(), (None,)),
        (lambda xp, x: xp.flip(xp.expand_dims(x, 1)), (None, 1, 3, 2)),
        (lambda xp, x: xp.concat([x, x[:1]]), (None, 3, 2)),
        (lambda xp, x: xp.concat([x, xp.ones((5, 1, 2))], axis=1), (5, 4, 2)),
        (lambda xp, x: xp.stack([x, xp.ones_like(x)], axis=1), (None, 2, 3, 2)),
        (lambda xp, x: xp.tile(xp.pad(x, 1), 2), (None, 5, 8)),
        (lambda xp, x: xp.repeat(x, 2, axis=1), (None, 6, 2)),
        (lambda xp, x: xp.argmax(xp.sort(x, axis=0)), ()),
        (lambda xp, x: xp.where(x > 3, x, 0), (None, 3, 2)),
        (written, (None, 3, 2)),
    ],
)
def test_what_can_be_inferred_is(function, shape):
    inferred, result = with_unknown_rows(function)
    assert inferred == shape
    assert_same(result, function(np, VALUES.copy()))


@pytest.mark.parametrize("function", [len, list, fh.unstack, lambda x: fh.sum(x) / x.size])
def test_what_needs_the_size_raises(function):
    with pytest.raises(TypeError):
        with_unknown_rows(lambda xp, x: function(x))
