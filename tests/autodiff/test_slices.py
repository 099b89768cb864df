"""The gradient of an array that is taken apart: a join if the parts make it up, or else a sum."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import farhand as fh

X = np.random.default_rng(0).standard_normal((3, 4, 6))
WHOLES = {
    "rows": [0, 1, 2],
    "rows in any order": [np.s_[:, -1], np.s_[:, 0], np.s_[:, 2], np.s_[:, 1]],
    "uneven slices": [np.s_[..., 3:], np.s_[..., :1], np.s_[..., 1:3]],
    "along two axes": [0, np.s_[:, :2], 1, np.s_[:, 2:], 2],
}
OTHERS = {
    "a gap": [0, 2],
    "a row twice": [0, 1, 1, 2],
    "an overlap": [np.s_[:2], np.s_[1:]],
    "steps": [np.s_[..., ::2], np.s_[..., 1::2]],
    "backwards": [np.s_[:1], np.s_[:0:-1]],
    "an empty slice": [np.s_[:0], np.s_[:1], np.s_[1:]],
    "a new axis": [np.s_[None, 0], np.s_[None, 1], np.s_[None, 2]],
    "rows and slices": [0, np.s_[1:]],
    "the whole too": [0, 1, 2, ...],
}


def weighted_squares(keys):
    return lambda x: sum(n * (x[key] ** 2).sum() for n, key in enumerate(keys, 1))


@pytest.mark.parametrize("wrap", [lambda f: f, fh.function], ids=["eager", "traced"])
@pytest.mark.parametrize("name", WHOLES | OTHERS)
def test_each_part_gives_its_share(device, name, wrap):
    keys, weights = (WHOLES | OTHERS)[name], np.zeros_like(X)
    for n, key in enumerate(keys, 1):
        weights[key] += 2 * n
    gradient = fh.grad(weighted_squares(keys))
    assert_allclose(wrap(gradient)(fh.asarray(X)).numpy(), weights * X)
    assert_allclose(wrap(fh.grad(lambda x: gradient(x).sum()))(fh.asarray(X)).numpy(), weights)
    each = wrap(fh.vmap(gradient))(fh.asarray(np.stack([X, -X])))
    assert_allclose(each.numpy(), [weights * X, -weights * X])


@pytest.mark.parametrize("name", WHOLES)
def test_parts_that_make_up_the_whole_are_joined(name):
    graph = fh.function(fh.grad(weighted_squares(WHOLES[name]))).trace(X).graph
    ops = {node.op for node in graph.nodes}
    assert ops & {"stack", "concat"}
    assert "assign" not in ops


def test_a_part_may_have_no_gradient_or_a_sparse_one(device):
    @fh.custom_gradient
    def blocked(x):
        return x * 1, lambda g: None

    def f(x):
        first, second, third = x
        return blocked(first).sum() + fh.nn.embedding(second, [1, 1]).sum() + 3 * third.sum()

    wanted = np.zeros_like(X)
    wanted[1, 1], wanted[2] = 2, 3
    assert_array_equal(fh.grad(f)(fh.asarray(X)).numpy(), wanted)


@pytest.mark.parametrize("takes_first", [False, True])
def test_a_part_may_be_used_in_one_branch_alone(takes_first):
    def f(x, flag):
        first, second, third = x
        return fh.cond(flag, lambda: first.sum(), lambda: 2 * second.sum()) + 3 * third.sum()

    found = fh.function(fh.grad(f))(fh.asarray(X), fh.asarray(takes_first))
    assert_array_equal(found.numpy()[:, 0, 0], [takes_first, 2 * (not takes_first), 3])
