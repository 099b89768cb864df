"""Holds each axis rule to its promise: the op's parts, combined, give what the whole gives."""

import functools
import itertools

import numpy as np
import pytest

import farhand as fh
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops import collectives, files, random, variables
from farhand_core.ops.base import labels
from farhand_core.ops.base.cells import UNLIMITED, Cell
from farhand_core.ops.base.labels import WHOLE
from farhand_core.ops.base.plan import Plan
from farhand_core.ops.base.registry import OPS, Effects, OpDef, register
from farhand_core.specs import SCALAR_SPECS, TensorSpec
from tests.core.axis_rules.calls import Held, calls_by_op

LABELLED = [
    name for name, op in OPS.items() if callable(op.axes) and Effects.CUSTOM not in op.effects
]


@pytest.fixture(scope="module")
def calls():
    return calls_by_op(seeds=range(8))


def specs_of(operands):
    return [SCALAR_SPECS.get(type(x)) or TensorSpec(x.shape, x.dtype) for x in operands]


def run(op, operands, attrs):
    """Returns the results, and then the new value of each variable."""
    values = [Cell(np.array(x), UNLIMITED) if type(x) is Held else x for x in operands]
    results = Plan(op, specs_of(operands), attrs, np).run(values)
    return [*results, *(x.read() for x in values if type(x) is Cell)]


def cut(x, term, label, part):
    return x[(slice(None),) * term.index(label) + (part,)] if label in term else x


def sizes_of_labels(terms, tensors):
    sizes = {}
    for term, x in zip(terms, tensors, strict=True):
        for label, size in zip(term, np.shape(x), strict=True):
            assert label is WHOLE or sizes.setdefault(label, size) == size
    return sizes


def run_in_parts(op, operands, attrs, rule, label, bounds, whole):
    """Returns what `run` does, from the parts of `label` that lie between `bounds`."""
    parts, lengths = [], []
    for part in itertools.starmap(slice, itertools.pairwise(bounds)):
        length = part.stop - part.start
        if bounds[-1] and not length and label not in rule.results[0]:
            continue  # a mesh has an empty part only where the whole is empty
        pieces = [
            cut(x, term, label, part) for x, term in zip(operands, rule.operands, strict=True)
        ]
        if "shape" in attrs:
            attrs = attrs | {"shape": cut(whole[0], rule.results[0], label, part).shape}
        parts.append(run(op, pieces, attrs))
        lengths.append(length)

    def merge(first, second):
        length = first[1] + second[1]
        return rule.combine.merge(np, first[0], second[0], first[1] / max(length, 1)), length

    terms = [
        *rule.results,
        *(t for t, x in zip(rule.operands, operands, strict=True) if type(x) is Held),
    ]
    for position, (term, pieces) in enumerate(zip(terms, zip(*parts, strict=True), strict=True)):
        if label in term:
            yield np.concatenate(pieces, term.index(label))
        elif position < len(rule.results):
            yield functools.reduce(merge, zip(pieces, lengths, strict=True))[0]
        else:  # a variable of which each part has a copy
            yield pieces[-1]


@pytest.mark.parametrize("name", LABELLED)
@np.errstate(all="ignore")
def test_parts_combine_to_the_whole(name, calls):
    op, rng = OPS[name], np.random.default_rng(0)
    was_split = False
    for operands, attrs in calls.get(name, []):
        whole = run(op, operands, attrs)
        rule = op.axis_labels(specs_of(operands), attrs)
        sizes = sizes_of_labels(
            [*rule.operands, *rule.results], [*operands, *whole[: len(rule.results)]]
        )
        for label, size in sizes.items():
            bounds = [0, *sorted(map(int, rng.integers(size + 1, size=2))), size]
            was_split |= len(set(bounds)) > 2
            found = run_in_parts(op, operands, attrs, rule, label, bounds, whole)
            context = f"{specs_of(operands)} {attrs} {rule}, with {label!r} cut at {bounds}"
            for ours, wanted in zip(found, whole, strict=True):
                np.testing.assert_allclose(ours, wanted, 1e-9, 1e-12, err_msg=context, strict=True)
    assert was_split, f"no call of {name} in calls.py has an axis that its rule lets be cut"


@pytest.mark.parametrize(
    ("name", "shapes", "attrs", "expected"),
    [
        ("add", [(4, 1), (4, 3)], {}, "a_,ab->ab"),
        ("sum", [(4, 3)], {"axis": 0, "keepdims": True}, "ab->_b"),
        ("median", [(4, 3)], {"axis": 0}, "_a->a"),
        ("matmul", [(5, 2, 3), (3, 4)], {}, "abc,cd->abd"),
        ("einsum", [(2, 2, 3)], {"subscripts": "iij->ij"}, "__a->_a"),
        ("solve", [(5, 2, 2), (2, 3)], {}, "a__,_b->a_b"),
        ("reshape", [(5, 2, 3, 4)], {"shape": (5, -1, 4)}, "a__b->a_b"),
        (
            "getitem",
            [(5, 2, 3)],
            {"pattern": ("all", None, (1, None, 1)), "copy": False},
            "a_b->a__b",
        ),
        (
            "assign",
            [(5, 2), (5,)],
            {"path": (("permute_dims", (("axes", (1, 0)),), 0),)},
            "ab,a->ab",
        ),
    ],
)
def test_rules_keep_no_more_whole_than_they_must(name, shapes, attrs, expected):
    rule = OPS[name].axis_labels([TensorSpec(shape, "float64") for shape in shapes], attrs)
    letters = {WHOLE: "_"}

    def spelled(term):
        return "".join(letters.setdefault(x, chr(ord("a") + len(letters) - 1)) for x in term)

    assert "->".join(",".join(map(spelled, side)) for side in rule[:2]) == expected


@pytest.mark.parametrize("combine", [labels.SUM, labels.MAX, labels.MEAN])
def test_tensors_merge_as_arrays_do(combine):
    a, b = np.random.default_rng(0).standard_normal((2, 5), "float32")
    merged = combine.merge(fh, fh.asarray(a), fh.asarray(b), 0.25)
    np.testing.assert_array_equal(merged.numpy(), combine.merge(np, a, b, 0.25), strict=True)


def test_an_op_of_the_core_needs_a_rule_or_a_reason():
    with pytest.raises(InvalidArgumentError, match="'silent' needs `axes`"):
        register(OpDef(name="silent", infer=lambda x: x, kernel=lambda xp, x: x))
    assert "silent" not in OPS


def test_a_users_op_needs_neither():
    fh.register_op("of_unknown_axes", lambda x: x, lambda xp, x: x)
    op = OPS.pop("of_unknown_axes")
    assert op.effects is Effects.CUSTOM
    assert op.axis_labels([TensorSpec((2,), "float64")], {}) is None


def test_ops_with_effects_say_so():
    for op, effects in [
        (OPS["add"], Effects.PURE),
        (random.NORMAL, Effects.RANDOM),
        (variables.READ, Effects.VARIABLE),
        (variables.ASSIGN_ADD, Effects.VARIABLE),
        (files.SAVE, Effects.FILE),
        *((op, Effects.COLLECTIVE) for op in collectives.ALL_REDUCE),
    ]:
        assert op.effects is effects
