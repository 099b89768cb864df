"""The shape rules of the mathematical ops on their own, as a trace or a worker runs them."""

import itertools

import pytest

import farhand as fh
from farhand_core.ops.base.registry import lookup

TRANSFORM = {"axes": (1,), "sizes": (None,), "norm": "backward"}

CALLS = [
    ("add", [(2, 3), (3,)], {}),
    *[(name, [(2, 3)], {"axis": 1}) for name in ("sum", "mean", "max", "var", "vector_norm")],
    ("cumulative_sum", [(2, 3)], {"axis": 1, "include_initial": True}),
    ("diff", [(2, 3)], {"axis": 1, "n": 2}),
    ("matmul", [(5, 2, 3), (3, 4)], {}),
    ("vecdot", [(2, 3), (3,)], {"axis": -1}),
    ("cross", [(2, 3), (3,)], {"axis": -1}),
    ("tensordot", [(2, 3), (3, 4)], {"left": (1,), "right": (0,)}),
    ("einsum", [(2, 3, 3), (1, 3, 4)], {"subscripts": "...ii,...ij->...ij"}),
    ("solve", [(2, 3, 3), (3, 4)], {}),
    ("pinv", [(2, 3, 4), (2,)], {}),
    *[(name, [(2, 3, 3)], {}) for name in ("inv", "det", "slogdet", "eig", "eigh")],
    ("qr", [(4, 3)], {"mode": "reduced"}),
    ("svd", [(4, 3)], {"full_matrices": False}),
    ("diagonal", [(4, 3)], {"offset": 1}),
    *[(name, [(2, 6)], TRANSFORM) for name in ("fft", "rfft", "irfft")],
]


def results(name, shapes, attrs):
    specs = lookup(name).result_specs([fh.TensorSpec(shape, "float32") for shape in shapes], attrs)
    return specs if isinstance(specs, tuple) else (specs,)


@pytest.mark.parametrize(("name", "shapes", "attrs"), CALLS, ids=[call[0] for call in CALLS])
def test_unknown_sizes_give_results_that_admit_the_real_ones(name, shapes, attrs):
    exact = results(name, shapes, attrs)
    for hidden in itertools.product([False, True], repeat=sum(map(len, shapes))):
        hide = iter(hidden)
        vague = [[None if next(hide) else size for size in shape] for shape in shapes]
        for spec, real in zip(results(name, vague, attrs), exact, strict=True):
            assert spec.dtype == real.dtype
            assert spec.admits(real.shape)


@pytest.mark.parametrize(("name", "shapes", "attrs"), CALLS, ids=[call[0] for call in CALLS])
def test_any_attributes_either_raise_a_clear_error_or_run(name, shapes, attrs):
    operands = [fh.ones(shape) for shape in shapes]
    with pytest.raises((TypeError, ValueError), match=f"^{name}: "):
        fh.apply_op(name, *operands, **attrs, unheard_of=1)
    for key, value in itertools.product(attrs, [None, -9, 2.5, "x", (), (0, 1), ((0,),)]):
        try:
            fh.apply_op(name, *operands, **attrs | {key: value})
        except (TypeError, ValueError) as error:
            assert str(error).startswith(f"{name}: ")
