"""Every function that takes a nest refuses one that holds itself, or is absurdly deep."""

import numpy as np
import pytest

import farhand as fh
from farhand._base.trees import MAX_DEPTH


def wrapped(leaf, depth):
    for _ in range(depth):
        leaf = [leaf]
    return leaf


def holds_itself_twice(leaf):
    nest = [leaf]
    nest += [nest, nest]
    return nest


def very_deep(leaf):
    return wrapped(leaf, 5_000)


def gradient_of(nest):
    with fh.GradientTape() as tape:
        y = fh.ones(())
    return tape.gradient(y, nest)


TAKERS = {
    "asarray": fh.asarray,
    "an operator": lambda nest: fh.ones(1) + nest,
    "an index": lambda nest: fh.ones(1)[nest],
    "fetch": fh.fetch,
    "stop_gradient": fh.stop_gradient,
    "grad": fh.grad(lambda nest: fh.ones(())),
    "gradient": gradient_of,
    "jvp": lambda nest: fh.jvp(lambda x: x, (nest,), (nest,)),
    "a traced argument": lambda nest: fh.function(lambda x: x)(nest),
    "a traced result": lambda nest: fh.function(lambda: nest)(),
    "cond": lambda nest: fh.function(lambda p: fh.cond(p, lambda: nest, lambda: nest))(np.True_),
    "while_loop": lambda nest: fh.while_loop(lambda *x: False, lambda *x: x, nest),
    "an optimiser": lambda nest: fh.optim.SGD().apply(nest, nest),
    "a collective": lambda nest: fh.collectives.all_reduce({"x": nest}),
    "NumPy": lambda nest: np.interp(fh.ones(1), nest, nest),
}


@pytest.mark.parametrize("make", [holds_itself_twice, very_deep])
@pytest.mark.parametrize("taker", TAKERS)
def test_an_endless_nest_is_refused(taker, make):
    with pytest.raises(fh.errors.InvalidArgumentError, match="holds itself, or is more than"):
        TAKERS[taker](make(fh.Variable(1.0)))


def test_a_checkpoint_refuses_a_dict_that_holds_itself(tmp_path):
    model = {"w": fh.Variable(1.0)}
    model["model"] = model
    with pytest.raises(fh.errors.InvalidArgumentError, match="holds itself"):
        fh.Checkpoint(tmp_path, model).save(1)


def test_an_attribute_that_holds_itself_is_refused():
    with pytest.raises(fh.errors.InvalidArgumentError, match="holds itself"):
        fh.Operation("reshape").set_attr("shape", holds_itself_twice(1))


def test_a_deep_nest_within_the_limit_is_walked():
    depth = MAX_DEPTH - 5
    assert fh.fetch(fh.function(lambda x: x)(wrapped(fh.ones(()), depth))) == wrapped(1.0, depth)


def test_a_list_that_appears_twice_is_no_cycle():
    shared = [fh.ones(())]
    assert fh.fetch({"a": shared, "b": [shared]}) == {"a": [1.0], "b": [[1.0]]}
    assert fh.asarray([shared, shared]).tolist() == [[1.0], [1.0]]
