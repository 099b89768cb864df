"""`vmap` gives what a loop gives, for every op and every choice of operands that differ."""

import itertools

import numpy as np
import pytest

import farhand as fh
from farhand._transforms import rules
from farhand_core.ops.base.registry import OPS, Effects
from tests.core.axis_rules.calls import Held, calls_by_op

EXAMPLES = 3  # as long as many other axes, so that a mix-up passes the shape rules
NAMES = [
    name
    for name, op in OPS.items()
    if callable(op.axes) and not op.effects & (Effects.VARIABLE | Effects.CUSTOM)
]

# These may go one example at a time when some operand other than the first differs.
LOOPED = """
    searchsorted isin repeat pad fold_groups fold_runs bincount histogram conv2d chain_conv2d
    conv2d_images
    conv2d_filters max_pool2d_spread max_pool2d_pick scatter unscatter
"""


@pytest.fixture(scope="module")
def calls():
    return calls_by_op(seeds=range(2))


def examples_of(name, x, rng):
    """Returns operands that are as valid as `x`."""
    if x.dtype.kind in "fc":
        return np.stack([x * scale for scale in (1, 0.5, 1.5)])
    if name in ("checked", "searchsorted") or (x.dtype.kind == "b" and "scatter" in name):
        return np.stack([x] * EXAMPLES)
    return np.stack([rng.permutation(x.ravel()).reshape(x.shape) for _ in range(EXAMPLES)])


def compare(name, operands, attrs, mapped, rng):
    def run(*given):
        results = fh.apply_op(name, *given, **attrs)
        return results if isinstance(results, tuple) else (results,)

    given = [examples_of(name, x, rng) if i in mapped else x for i, x in enumerate(operands)]
    each = [
        fh.fetch(run(*(x[n] if i in mapped else x for i, x in enumerate(given))))
        for n in range(EXAMPLES)
    ]
    axes = tuple(0 if i in mapped else None for i in range(len(given)))
    found = fh.fetch(fh.vmap(run, axes)(*given))
    context = f"{list(map(np.shape, operands))} {attrs}, mapping {mapped}"
    for ours, column in zip(found, zip(*each, strict=True), strict=True):
        np.testing.assert_allclose(
            ours, np.stack(column), 1e-8, 1e-11, err_msg=context, strict=True
        )


@pytest.mark.parametrize("name", NAMES)
def test_an_op_with_labels(name, calls, monkeypatch):
    if name not in LOOPED.split() and Effects.COLLECTIVE not in OPS[name].effects:
        monkeypatch.delattr(rules, "_one_by_one")
    rng = np.random.default_rng(0)
    for operands, attrs in calls[name]:
        assert Held not in map(type, operands)
        if name == "gather" and np.asarray(operands[-1]).dtype == bool:
            continue
        arrays = [i for i, x in enumerate(operands) if isinstance(x, np.ndarray)]
        if not arrays:
            continue
        for mapped in {*itertools.combinations(arrays, 1), tuple(arrays)}:
            compare(name, operands, attrs, mapped, rng)


UNLABELLED = {
    "strided": ([np.arange(6.0), 1], {"shape": (2, 2), "strides": (1, 2)}),
    "derive_key": ([np.array(5), 1], {}),
    "random_uniform_like": ([1, 2, np.ones(4)], {"dtype": fh.float64}),
    "random_row_order": ([1, 2, np.ones(4)], {}),
}


@pytest.mark.parametrize("name", UNLABELLED)
def test_an_op_without_labels(name):
    operands, attrs = UNLABELLED[name]
    mapped = [i for i, x in enumerate(operands) if isinstance(x, np.ndarray)]
    compare(name, operands, attrs, mapped, np.random.default_rng(0))


@pytest.mark.parametrize("f", [fh.nonzero, fh.unique_values, lambda x: x[x > 0]])
def test_a_size_that_values_decide_is_refused(f):
    with pytest.raises(NotImplementedError, match="size that values decide"):
        fh.vmap(f)(fh.eye(3))
