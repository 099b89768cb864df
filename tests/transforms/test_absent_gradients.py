"""Where a branch or a loop decides that a gradient is `None`, traced code does as eager code."""

import functools
import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import farhand as fh
from farhand_core.graphs import ir
from tests.transforms.test_traced_steps import repeat, square, when

START = np.random.default_rng(0).normal(size=(4, 3))
NO, YES = np.int64(0), np.int64(1)


def untraced(f):
    return f


class Run:
    """The state of one random program. `wrap` is put around some of its functions."""

    def __init__(self, wrap):
        self.wrap = functools.cache(wrap)
        self.weights = [fh.Variable(row) for row in START]
        self.count = fh.Variable(0)
        self.generator = fh.random.Generator(0)
        self.optimizer = fh.optim.Adam(0.1, weight_decay=0.1)


def expression(rng, depth):
    """Returns a function from the weights and some small counts to a vector."""
    i, j = rng.randrange(4), rng.randrange(4)
    if not depth:
        return rng.choice([lambda ws, ks: fh.sin(ws[i])] * 3 + [lambda ws, ks: fh.ones(3)])
    a, b = expression(rng, depth - 1), expression(rng, rng.randrange(depth))

    def pair(ws, ks):
        x, y = fh.cond(ks[i] > 0, lambda: (a(ws, ks), ws[j] * 2), lambda: (ws[i] * 3, b(ws, ks)))
        return fh.cond(ks[j] > 1, lambda: x, lambda: y)

    def swaps(ws, ks):
        x, y = repeat(ks[i], lambda _, xs: (fh.sin(xs[1]), xs[0] * ws[j]), (a(ws, ks), b(ws, ks)))
        return x if j % 2 else fh.cond(ks[j] > 0, lambda: x, lambda: y)

    def recomputed(ws, ks):
        x, y = fh.remat(lambda: (a(ws, ks), b(ws, ks)))()
        return fh.cond(ks[i] > 0, lambda: x, lambda: y)

    return rng.choice(
        [
            lambda ws, ks: a(ws, ks) * b(ws, ks),
            lambda ws, ks: fh.cond(ks[i] > 0, lambda: a(ws, ks), lambda: b(ws, ks)),
            lambda ws, ks: fh.cond(ws[i][0] > 0, lambda: a(ws, ks), lambda: b(ws, ks)),
            lambda ws, ks: repeat(ks[i], lambda _, x: fh.sin(x) + a(ws, ks), b(ws, ks)),
            lambda ws, ks: repeat(ks[i], lambda _, x: a(ws, ks), b(ws, ks)),
            lambda ws, ks: fh.scan(lambda x, k: (x * k + a(ws, ks), None), b(ws, ks), ks[:2])[0],
            pair,
            swaps,
            recomputed,
        ]
    )


def each(f):
    return lambda gs, ws: [g if g is None else f(g, w) for g, w in zip(gs, ws, strict=True)]


def or_else(f):
    return lambda gs, ws: [f(w) if g is None else g for g, w in zip(gs, ws, strict=True)]


def with_neighbours(gs, ws):
    terms = [[g for g in pair if g is not None] for pair in itertools.pairwise([*gs, gs[0]])]
    return [sum(pair) if pair else None for pair in terms]


def shared_out(gs, ws):
    count = len([g for g in gs if isinstance(g, fh.Tensor)])
    return fh.tree_map(lambda g: g / count - 0.5, gs)


CHANGES = [
    each(lambda g, w: g * (w > 0)),
    each(lambda g, w: g + 0.1 * w),
    or_else(fh.zeros_like),
    or_else(fh.cos),
    with_neighbours,
    shared_out,
    lambda gs, ws: gs[::-1],
    lambda gs, ws: fh.optim.clip_by_global_norm(gs, 1)[0],
]


def outcome(seed, wrap):
    rng, run = random.Random(seed), Run(wrap)
    loss = expression(rng, 2)
    changes = rng.choices(CHANGES, k=rng.randrange(3))
    source = rng.choice(["given"] * 3 + ["drawn", "counted"])
    inner, outer, whole = rng.choice(
        [[run.wrap if x == "1" else untraced for x in flags] for flags in ("001", "110", "111")]
    )

    def gradients(ks):
        if source == "drawn":
            ks = ks * (fh.random.uniform((4,), seed=run.generator) < 0.7)
        elif source == "counted":
            ks = (ks + run.count.assign_add(1)) % 3
        with fh.GradientTape() as tape:
            value = loss(run.weights, ks).sum()
        return tape.gradient(value, run.weights)

    def step(ks):
        gs = gradients(ks)
        for change in changes:
            gs = change(gs, run.weights)
        run.optimizer.apply(gs, run.weights)
        if gs[0] is not None:
            run.count.assign_add(10)
        return gs

    gradients, changes, step = inner(gradients), list(map(outer, changes)), whole(step)
    results = [step(np.array(rng.choices([0, 0, 1, 2], k=4))) for _ in range(4)]
    found = [g for gs in results for g in gs] + [*run.weights, run.count]
    return [None if x is None else x.numpy() for x in found]


@pytest.mark.filterwarnings("ignore:.* runs eagerly", "ignore:.* was traced again")
@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 80))]
)
def test_a_random_step(seed):
    ours, wanted = outcome(seed, fh.function), outcome(seed, untraced)
    assert [x is None for x in ours] == [x is None for x in wanted]
    for x, y in zip(ours, wanted, strict=True):
        if x is not None:
            np.testing.assert_allclose(x, y, 1e-7, 1e-9)


def gradient(w, k):
    with fh.GradientTape() as tape:
        tape.watch(w)
        loss = when(k > 0, lambda: square(w))
    return tape.gradient(loss, w)


def or_ones(w, k):
    return fh.ones_like(w) if (g := gradient(w, k)) is None else g


def test_each_answer_has_one_trace(device):
    f, w = fh.function(or_ones), fh.ones(2)
    assert [f(w, k).tolist() for k in (NO, YES, YES, NO)] == [[1, 1], [2, 2], [2, 2], [1, 1]]
    assert f.trace_count == 2


@pytest.mark.parametrize("is_open", [False, True])
def test_a_returned_gradient_is_none(device, is_open):
    specs = [fh.TensorSpec((None,), fh.float64), fh.TensorSpec((), fh.int64)]
    f = fh.function(gradient, specs if is_open else None)
    assert f(fh.ones(2), NO) is None and f(fh.ones(3), YES).tolist() == [2, 2, 2]


def test_so_is_a_jacobian():
    @fh.function
    def f(w, k):
        with fh.GradientTape() as tape:
            tape.watch(w)
            y = fh.cond(k > 0, lambda: w * 2, lambda: fh.ones(2))
        return tape.jacobian(y, w)

    assert f(fh.ones(2), NO) is None and f(fh.ones(2), YES).tolist() == [[2, 0], [0, 2]]


def test_the_python_code_runs_once_a_call_where_it_has_effects():
    calls = [0]

    @fh.function
    def f(w, k):
        calls[0] += 1
        return or_ones(w, k) * calls[0]

    assert [f(fh.ones(1), k).item() for k in (NO, YES, NO)] == [1, 4, 3]


def probed_ops(f, *args):
    f(*args)
    ((trace, *_), *_) = f._traces._variants.values()
    return [{node.op for node in ir.walk(probe.graph.nodes)} for probe in trace.probes]


def test_only_the_conditions_are_computed_ahead():
    def f(steps, w, k):
        with fh.GradientTape() as tape:
            tape.watch(w)
            loss = repeat(steps or k, lambda j, x: x + when(j > 0, lambda: fh.sin(w)), 0.0)
        return tape.gradient(loss, w)

    (ops,) = probed_ops(fh.function(f), None, fh.asarray(1.0), fh.asarray(2))
    assert "while_loop" in ops and not ops & {"sin", "cos", "multiply"}
    assert probed_ops(fh.function(f), 2, fh.asarray(1.0), fh.asarray(2)) == []


def test_under_a_tape_or_vmap():
    f, ws = fh.function(or_ones), fh.asarray([[1.0], [3.0]])
    for k, values, slope in (NO, [[1], [1]], 0), (YES, [[2], [6]], 2):
        assert fh.vmap(f, (0, None))(ws, k).tolist() == values
        assert fh.grad(lambda w, k: f(w, k).sum())(ws[0], k).item() == slope
    assert f(ws[0], NO).item() == 1


def test_a_loop_of_steps_runs_eagerly():
    def total(ks):
        return fh.scan(lambda w, k: (w + or_ones(w, k), w), fh.ones(()), ks)

    with pytest.warns(UserWarning, match="total runs eagerly"):
        last, _ = fh.function(total)(fh.asarray([0, 1, 0]))
    assert last.item() == 7
    assert total(fh.zeros(0))[1].shape == (0,)


def second_order(ws, k):
    with fh.GradientTape() as tape:
        tape.watch(ws)
        product = fh.grad(lambda w: (lambda x: square(w) + when(k > 0, lambda: x))(w * ws[1]))
        penalty = square(product(ws[0]))
    return tape.gradient(penalty, ws)


def by_example(ws, k):
    def slope(count):
        with fh.GradientTape() as tape:
            tape.watch(ws)
            y = repeat(count, lambda j, x: ws[0] * 2, ws[1] * 3)
        return tape.gradient(y, ws)

    return fh.vmap(slope)(fh.stack([k, 2 * k]))


@pytest.mark.parametrize("f", [second_order, by_example])
@pytest.mark.parametrize("k", [NO, YES])
def test_what_no_condition_can_tell_runs_eagerly(f, k):
    args = [fh.asarray(2.0), fh.asarray(3.0)], fh.asarray(k)
    with pytest.warns(UserWarning, match="runs eagerly"):
        np.testing.assert_equal(fh.fetch(fh.function(f)(*args)), fh.fetch(f(*args)))


def test_a_function_with_very_many_answers_runs_eagerly(monkeypatch):
    monkeypatch.setattr(sys.modules[fh.function.__module__], "_MAX_ANSWERS", 4)

    @fh.function
    def f(ks):
        return [gradient(fh.ones(()), k) is not None for k in ks]

    with pytest.warns(UserWarning, match="f runs eagerly"):
        for ks in itertools.product([False, True], repeat=3):
            assert f(np.array(ks)) == list(ks)
    assert f.trace_count == 3


def descent(optimizer, device=None):
    """Returns two weights, and a step that lowers the greater."""
    ws = [fh.Variable(fh.asarray(x, device=device)) for x in (4.0, 3.5)]

    def step():
        with fh.GradientTape() as tape:
            loss = fh.cond(ws[0] > ws[1], lambda: ws[0] * 1, lambda: ws[1] * 1)
        optimizer.apply(tape.gradient(loss, ws), ws)
        return loss

    return ws, step


def test_a_graph_alone_has_zeros(device, tmp_path):
    fh.function(gradient).trace(fh.ones(2), NO).save(tmp_path / "f")
    with fh.graphs.FunctionBuilder("f") as builder:
        specs = fh.TensorSpec((2,), fh.float64), fh.TensorSpec((), fh.int64)
        g = gradient(*map(builder.add_parameter, specs))
    for graph in fh.graphs.load(tmp_path / "f"), builder.finalize(g):
        assert [graph(fh.ones(2), k)[0].tolist() for k in (NO, YES)] == [[0, 0], [2, 2]]
    ws, step = descent(fh.optim.SGD(1))
    graph = fh.function(step).trace()
    assert [graph()[0].item() for _ in range(3)] == [4, 3.5, 3]
    assert [w.item() for w in ws] == [2, 2.5]


@pytest.mark.parametrize(
    "optimizer", [fh.optim.Adam(), fh.optim.SGD(1, 0.5), fh.optim.SGD(1, weight_decay=0.1)]
)
def test_it_fails_where_zeros_would_move_a_variable(optimizer):
    ws, step = descent(optimizer)
    with pytest.raises(fh.errors.InvalidArgumentError, match="unconnected_gradients='zero'"):
        fh.function(step).trace()()[0].item()
    assert [w.item() for w in ws] == [4, 3.5]


def test_threads_can_share_a_step_that_changes_its_own_condition(session):
    ws, step = descent(fh.optim.SGD(1), session.devices()[0])
    step = fh.function(step)
    with ThreadPoolExecutor(3) as pool:
        losses = list(pool.map(lambda _: step().item(), range(30)))
    assert sorted(losses) == [4 - n / 2 for n in reversed(range(30))]
    assert [w.item() for w in ws] == [-11, -11.5] and step.trace_count == 2


@pytest.mark.filterwarnings("ignore:.* runs eagerly")
@pytest.mark.parametrize("outer", [untraced, fh.function])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_gradient_of_another_functions_gradient(outer, depth):
    def slope(w, other, k):
        return fh.grad(lambda w: (lambda x: square(w) + when(k > 0, lambda: x))(w * other))(w)

    def second(ws, k):
        with fh.GradientTape() as tape:
            tape.watch(ws)
            y = slope(*ws, k)
        return tape.gradient(y, ws)

    for _ in range(depth):
        slope = fh.function(slope)
    second, ws = outer(second), [fh.asarray(2.0), fh.asarray(3.0)]
    found = [[g if g is None else g.item() for g in second(ws, fh.asarray(k))] for k in (0, 1)]
    assert found == [[2, None], [2, 1]]


def test_a_failed_condition_leaves_no_trace():
    @fh.function
    def f(w, ks, i):
        try:
            return gradient(w, ks[i])
        except IndexError:
            return None

    with pytest.raises(fh.errors.FailedPreconditionError, match="past an exception"):
        f(fh.ones(1), fh.ones(2), np.int64(5))
    assert f(fh.ones(1), fh.ones(2), YES).item() == 2


def test_a_component_has_zeros_if_another_has_the_gradient(session):
    device = fh.ParallelDevice(session.devices()[:2])
    f, w = fh.function(gradient), device.pack([[1.0], [1.0]])
    assert [g.item() for g in device.unpack(f(w, device.pack([0, 1])))] == [0, 2]
    assert f(w, device.pack([0, 0])) is None
