"""Matrix products, contractions and `einsum` against NumPy."""

from functools import partial

import numpy as np
import pytest

import farhand as fh
from tests.oracle import ALL_DTYPES, assert_same, check, random_array, random_shape


def promoted(function):
    """Returns NumPy's `function`, made to round half precision only once, at the end."""

    def reference(*arrays, **options):
        dtype = fh.result_type(*(x.dtype for x in arrays))
        wide = np.float32 if dtype in (fh.float16, fh.bfloat16) else dtype
        return np.asarray(function(*(x.astype(wide) for x in arrays), **options)).astype(dtype)

    return reference


def operands(rng, dtype, *shapes):
    """Arrays of small multiples of 1/4, whose sums of products are exact in any order."""
    dtypes = [dtype, *rng.choice([dtype, rng.choice(ALL_DTYPES)], len(shapes) - 1)]
    return [random_array(rng, *pair) for pair in zip(shapes, dtypes, strict=True)]


def squeezed_at_random(rng, shape):
    return tuple(int(rng.choice([size, 1])) for size in shape[rng.integers(len(shape) + 1) :])


def test_matmul_matches_numpy(device):
    rng = np.random.default_rng(0)
    for dtype in ALL_DTYPES * 5:
        *stack, rows, inner, columns = random_shape(rng, 3, 5)
        left = (*stack, rows, inner) if rng.random() < 0.8 else (inner,)
        right = (*squeezed_at_random(rng, stack), inner, columns)
        right = right if rng.random() < 0.8 else (inner,)
        check(fh.matmul, promoted(np.matmul), *operands(rng, dtype, left, right))


def test_vecdot_matches_numpy(device):
    rng = np.random.default_rng(0)
    for dtype in ALL_DTYPES * 4:
        stack, tail = random_shape(rng, 0, 2), random_shape(rng, 1, 2)
        shapes = (*stack, *tail), (*squeezed_at_random(rng, stack), *tail)
        axis = int(rng.integers(-len(tail), 1))
        check(fh.vecdot, promoted(np.vecdot), *operands(rng, dtype, *shapes), axis=axis)


def test_tensordot_matches_numpy(device):
    rng = np.random.default_rng(0)
    for dtype in ALL_DTYPES * 2:
        left, shared, right = (random_shape(rng, 0, 2) for _ in range(3))
        a, b = operands(rng, dtype, left + shared, shared + right)
        check(fh.tensordot, promoted(np.tensordot), a, b, axes=len(shared))
        axes = list(range(len(shared))), [-1 - axis for axis in reversed(range(len(shared)))]
        check(fh.tensordot, promoted(np.tensordot), a.T, b.T, axes=axes)


def test_matrix_transpose_is_a_view(device):
    x = fh.zeros((2, 2, 3))
    fh.matrix_transpose(x)[1, 2, 0] = 7
    assert x[1, 0, 2] == 7


def random_equation(rng):
    sizes = dict(zip("abCD", random_shape(rng, 4, 4), strict=True))
    stack = random_shape(rng, 0, 2)
    terms, shapes = [], []
    for _ in range(rng.integers(1, 4)):
        letters = rng.choice(list(sizes), rng.integers(4)).tolist()
        shape = [sizes[letter] if rng.random() < 0.9 else 1 for letter in letters]
        if rng.random() < 0.4:
            place = rng.integers(len(letters) + 1)
            letters.insert(place, "...")
            shape[place:place] = squeezed_at_random(rng, stack)
        terms.append("".join(letters))
        shapes.append(tuple(shape))
    subscripts = ", ".join(terms)
    if rng.random() < 0.6:
        kept = [letter for letter in sizes if letter in subscripts and rng.random() < 0.5]
        subscripts += " -> " + "".join(rng.permutation([*kept, "..."]))
    return subscripts, shapes


def test_einsum_matches_numpy(device):
    rng = np.random.default_rng(0)
    for dtype in ALL_DTYPES * 12:
        subscripts, shapes = random_equation(rng)
        reference = promoted(partial(np.einsum, subscripts))
        check(partial(fh.einsum, subscripts), reference, *operands(rng, dtype, *shapes))


@pytest.mark.parametrize("dtype", [fh.bool, fh.int8, fh.bfloat16, fh.float64, fh.complex64])
def test_large_einsums_match_numpy(device, dtype):
    rng = np.random.default_rng(0)
    for subscripts, shapes in [
        ("ij,jk,kl->li", [(20, 21), (21, 22), (22, 3)]),
        ("...qd,...kd", [(2, 1, 20, 16), (3, 20, 16)]),
        ("iij,kl->jl", [(9, 9, 20), (20, 20)]),
    ]:
        arrays = [random_array(rng, shape, dtype) for shape in shapes]
        check(partial(fh.einsum, subscripts), promoted(partial(np.einsum, subscripts)), *arrays)


def test_einsum_takes_numbered_axes(device):
    a, b = np.arange(12).reshape(2, 2, 3), np.arange(6).reshape(3, 2)
    check(fh.einsum, np.einsum, a, [..., 30, 1], b, [1, 2])
    check(fh.einsum, np.einsum, a, [0, 0, 1], b, [1, 2], [2, 0], optimize=True)


def test_einsum_of_a_diagonal_writes_through(device):
    x = fh.eye(2)
    diagonal = fh.einsum("ii->i", x)
    diagonal += 1
    assert_same(x, 2 * np.eye(2))


@pytest.mark.parametrize(
    ("subscripts", "message"),
    [
        ("ij", "takes 1 operand, not 2"),
        ("ij,jk", r"the axes 'j' of 'ij,jk' differ in \(2, 3\) and \(4, 5\)"),
        ("ii,jk", "the axes 'i'"),
        ("...,...", "the axes under '...'"),
        ("i,jk", r"'i' doesn't fit the shape \(2, 3\)"),
        ("ij,kl->z", "'z' must come once"),
        ("ij,kl->ii", "'i' must come once"),
        ("i...,kl->i", "needs a '...' too"),
        ("i$,kl", "subscripts are letters"),
        ("i..,kl", "subscripts are letters"),
    ],
)
def test_einsum_explains_bad_subscripts(subscripts, message):
    with pytest.raises(ValueError, match=f"einsum: .*{message}"):
        fh.einsum(subscripts, fh.ones((2, 3)), fh.ones((4, 5)))


def test_shape_errors_raise_at_the_call(device):
    a, b = fh.ones((2, 3)), fh.ones((4, 5))
    with pytest.raises(ValueError, match=r"^matmul: inner sizes differ, \(2, 3\) and \(4, 5\)$"):
        a @ b
    with pytest.raises(ValueError, match=r"matmul: needs at least 1 axis, but got the shape \(\)"):
        a @ 2
    with pytest.raises(ValueError, match=r"matmul: the stacks \(2, 1, 1\) and \(3, 1, 1\)"):
        fh.ones((2, 1, 1)) @ fh.ones((3, 1, 1))
    with pytest.raises(ValueError, match="vecdot: the sizes along axis -1 differ"):
        fh.vecdot(a, fh.ones(1))
    with pytest.raises(ValueError, match=r"tensordot: the axes \(-1,\) of \(2, 3\) and \(0,\) of"):
        fh.tensordot(a, b, axes=1)
    with pytest.raises(ValueError, match="matrix_transpose: needs at least 2 axes"):
        fh.matrix_transpose(a[0])


def test_a_stack_times_one_matrix(device):
    rng = np.random.default_rng(0)
    for dtype in ALL_DTYPES:
        stack, matrix = operands(rng, dtype, (2, 3, 2, 4), (4, 5))
        for view in lambda x: x, lambda x: x[:, ::2], lambda x: x[:0]:
            expected = promoted(np.matmul)(view(stack), matrix)
            assert_same(view(fh.asarray(stack)) @ fh.asarray(matrix), expected)
