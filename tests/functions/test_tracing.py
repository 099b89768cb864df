"""`function`: what is traced, when, and what traced code may not do."""

import collections
import copy
import dataclasses
import gc
import threading
import warnings
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import farhand as fh
from farhand._functions.traces import MAX_TRACES
from farhand.errors import FailedPreconditionError, InvalidArgumentError, InvalidTypeError
from tests.support import W0

Pair = collections.namedtuple("Pair", "left right")


def test_nested_arguments_and_results(device):
    @fh.function
    def f(pair, table, *, scale):
        total = (pair.left + table["a"][0]) * scale
        return {"total": total, "rest": Pair(None, [pair.right, "text", total])}

    for step in range(2):
        result = f(Pair(fh.ones(2) * step, np.arange(3)), {"a": [fh.ones(2)]}, scale=3)
        assert_array_equal(result["total"].numpy(), [3 * (step + 1)] * 2)
        nothing, (right, text, again) = result["rest"]
        assert (nothing, text, right.tolist()) == (None, "text", [0, 1, 2])
        assert again.tolist() == result["total"].tolist()
        assert right.device == again.device == device
    assert f.trace_count == 1


def test_a_call_is_one_op(session):
    f = fh.function(lambda x: fh.sum(fh.tanh(x @ x) + 1))
    x = fh.ones((3, 3), device=W0)
    before = session.stats(W0).ops_executed
    results = [f(x) for _ in range(5)]
    assert session.stats(W0).ops_executed == before + 5
    assert_allclose(fh.fetch(results), 9 * (np.tanh(3) + 1))


def test_a_graph_may_be_larger_than_any_attribute(session):
    def f(x):
        return sum(x * np.full(8000, float(i)) for i in range(150))

    assert float(fh.function(f)(fh.ones(1, device=W0))[0]) == sum(range(150))


def test_what_makes_a_new_trace():
    f = fh.function(lambda x, k=None: x)
    v, w = fh.Variable(1.0), fh.Variable(1.0)
    calls = [
        (fh.ones(2),),
        (fh.ones(3),),
        (fh.ones(2, dtype=fh.float32),),
        ([fh.ones(2)],),
        *[(fh.ones(2), k) for k in (1, 1.0, True, 0.0, -0.0, float("nan"), "a", v, w)],
    ]
    for count, args in enumerate(calls, 1):
        for _ in range(3):
            f(*args)
        assert f.trace_count == count
    f(np.zeros(2))
    assert f.trace_count == len(calls)


def test_constant_retracing_warns_once_and_the_cache_is_bounded():
    f = fh.function(lambda x, k: x * k)
    x = fh.ones(1)
    with pytest.warns(UserWarning, match="pass numbers that change as tensors") as caught:
        for k in range(MAX_TRACES + 1):
            assert f(x, k).tolist() == [k]
            f(x, 1)
    assert [warning.filename for warning in caught] == [__file__]
    assert f.trace_count == MAX_TRACES + 1
    f(x, 0)
    assert f.trace_count == MAX_TRACES + 2


def test_writes_to_captured_tensors_and_variables_are_seen(device):
    tensor, variable = fh.ones(2), fh.Variable(np.ones(2))
    f = fh.function(lambda: tensor + variable + np.array([0.0, 1.0]))
    assert f().tolist() == [2, 3]
    tensor += 10
    variable.assign_add(100)
    assert f().tolist() == [112, 113]
    variable.assign_add(100)
    assert f().tolist() == [212, 213]
    assert f.trace_count == 2


def test_a_write_reaches_captured_views_and_nested_functions(device):
    whole = fh.zeros(3)
    view = whole[1:]
    inner = fh.function(lambda: view * 2)
    outer = fh.function(lambda: inner() + 1)
    for value in (1, 2, 3):
        whole[1] = value
        assert outer().tolist() == [2 * value + 1, 1]


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: float


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda n: n, lambda n: n),
        (lambda n: {n: None}, lambda table: next(iter(table))),
        (lambda n: {(n,): None}, lambda table: next(iter(table))[0]),
        (lambda n: frozenset([n]), min),
        (Settings, lambda settings: settings.scale),
    ],
)
def test_numbers_that_are_equal_but_differ_have_their_own_traces(wrap, unwrap):
    f = fh.function(lambda argument: repr(unwrap(argument)))
    for number in (1, 1.0, True, 0.0, -0.0, float("nan"), float("nan")):
        with warnings.catch_warnings(action="ignore"):
            assert f(wrap(number)) == repr(number)
    assert f.trace_count == 6


def test_updates_keep_their_order(device):
    v = fh.Variable([1.0, 2.0])

    @fh.function
    def f(x):
        first = v.read()
        v.assign(v * x)
        second = v + 0
        v[0] = 5
        v.assign_sub(1)
        return first, second, v

    assert [x.tolist() for x in f(fh.asarray(2.0))] == [[1, 2], [2, 4], [4, 3]]
    assert [x.tolist() for x in f(fh.asarray(2.0))] == [[4, 3], [8, 6], [4, 5]]


def test_a_function_without_results_still_runs(device):
    v = fh.Variable(0)

    @fh.function
    def count(variable):
        variable += 1

    assert [count(v), count(v)] == [None, None]
    assert int(v) == 2


@pytest.mark.parametrize("make", [lambda: fh.optim.SGD(0.1, 0.9), lambda: fh.optim.Adam(0.1)])
def test_an_optimiser_keeps_its_state_between_calls(device, make):
    def train(wrap):
        w, optimizer = fh.Variable([1.0, -2.0]), make()
        step = wrap(lambda: optimizer.apply(fh.grad(lambda w: fh.sum(w**4))(w), w))
        for _ in range(4):
            step()
        return w.numpy()

    assert_array_equal(train(fh.function), train(lambda f: f))


def test_each_call_draws_what_it_would_eagerly(device):
    def draws(wrap):
        fh.random.seed(1)
        stream = fh.random.Generator(2)

        def f():
            own = fh.random.Generator(3)
            seeds = None, None, stream, 4, own
            return fh.stack([fh.random.normal(2, seed=seed) for seed in seeds])

        f = wrap(f)
        return np.stack([f().numpy(), f().numpy(), fh.random.normal((5, 2)).numpy()])

    traced = draws(fh.function)
    assert_array_equal(traced, draws(lambda f: f))
    assert (traced[0] != traced[1]).all(axis=1).tolist() == [True, True, True, False, False]


def test_nested_functions_are_inlined_and_traced_once(device):
    v = fh.Variable(0.0)

    @fh.function
    def inner(x):
        v.assign_add(1)
        return x * v + fh.random.uniform() * 0

    @fh.function
    def outer(x):
        closure = fh.function(lambda y: y + x)
        return closure(inner(inner(x)))

    assert [float(outer(fh.asarray(1.0))) for _ in range(2)] == [3, 13]
    assert (inner.trace_count, outer.trace_count) == (1, 1)


def test_methods_have_traces_for_each_instance():
    class Scaler:
        def __init__(self, factor):
            self.factor = fh.Variable(factor)

        @fh.function(input_signature=[fh.TensorSpec((None,), fh.float64)])
        def scale(self, x):
            return x * self.factor

    two, three = Scaler(2.0), Scaler(3.0)
    assert [s.scale([1.0]).item() for s in (two, three, two)] == [2, 3, 2]
    assert two.scale.trace_count == 1
    for twin in (copy.copy(two), copy.deepcopy(two)):
        twin.factor = fh.Variable(5.0)
        assert [twin.scale([1.0]).item(), two.scale([1.0]).item()] == [5, 2]
    gone = weakref.ref(three)
    del three
    gc.collect()
    assert gone() is None


def test_a_function_can_write_to_its_own_tensors(device):
    @fh.function
    def f(x):
        y = x.copy()
        row = y[0]
        row += 1
        y[1, ::2] = fh.asarray([7.0, 8.0])
        table = fh.asarray([1.0, 2.0])
        table[0] += x[0, 0]
        return y, row, table

    x = fh.ones((2, 3))
    for _ in range(2):
        y, row, table = f(x)
        assert (y.tolist(), row.tolist()) == ([[2, 2, 2], [7, 1, 8]], [2, 2, 2])
        assert table.tolist() == [2, 2]
    assert x.tolist() == [[1] * 3] * 2


def test_results_are_the_callers_own(device):
    f = fh.function(lambda x: (x, x, fh.asarray([1.0])))
    x = fh.ones(1)
    for _ in range(2):
        first, second, constant = f(x)
        first += 1
        constant += 5
        assert [t.item() for t in (x, first, second, constant)] == [1, 2, 1, 6]


@pytest.mark.parametrize("write", [lambda t: t.__iadd__(1), lambda t: t[:1].__setitem__(0, 2)])
def test_writing_to_an_argument_or_a_capture_raises(write):
    outside = fh.ones(2)
    with pytest.raises(InvalidArgumentError, match=r"Write to a \.copy\(\)"):
        fh.function(write)(outside)
    with pytest.raises(InvalidArgumentError, match=r"Write to a \.copy\(\)"):
        fh.function(lambda: write(outside))()
    assert outside.tolist() == [1, 1]


def test_a_view_from_outside_keeps_no_traced_value():
    whole = fh.zeros(3)
    view = whole[1:]
    whole += 1
    assert fh.function(lambda: view * 2)().tolist() == [2, 2]
    assert view.tolist() == [1, 1]


@pytest.mark.parametrize("read", [bool, float, np.asarray, fh.fetch, lambda x: x > 0 and x])
def test_reading_a_traced_value_says_what_to_write(read):
    with pytest.raises(InvalidTypeError, match=r"farhand\.cond or farhand\.where.*while_loop"):
        fh.function(read)(fh.asarray(1.0))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x + 1,
        lambda x: fh.ones(2, device=W0) + x,
        lambda x: x.numpy(),
        lambda x: x.to_device(W0),
        lambda x: fh.Variable([0.0, 0.0]).assign(x),
        lambda x: fh.function(lambda: x + 1)(),
        lambda x: fh.function(lambda y: y)(x),
    ],
)
def test_a_value_used_after_its_trace_says_what_to_write(session, use):
    leaked = []

    @fh.function
    def leaky(x):
        leaked.append(x * 2)

    leaky(fh.ones(2))
    with pytest.raises(FailedPreconditionError, match=r"has ended\. Return the tensor from leaky"):
        use(leaked[0])


def test_printing_a_traced_tensor_names_it():
    def shown(x):
        return repr(x + 1)

    assert fh.function(shown)(fh.ones(2)).startswith("Tensor(<add, traced in shown>, shape=(2,)")


def test_other_mistakes_get_clear_errors():
    with pytest.raises(InvalidArgumentError, match="Create it outside"):
        fh.function(lambda: fh.Variable(1.0))()
    with pytest.raises(InvalidTypeError, match="a set, which is not hashable"):
        fh.function(lambda x: x)({1})
    with pytest.raises(InvalidTypeError, match="has no values"):
        fh.function(lambda x: x)(fh.TensorSpec((), fh.float32))
    with pytest.raises(InvalidArgumentError, match="no pass 'fusing'"):
        fh.function(abs, passes={"fusing": False})
    endless = fh.function(lambda x: endless(x))
    with pytest.raises(InvalidArgumentError, match="calls itself"):
        endless(fh.ones(1))


def test_a_failed_trace_leaves_nothing_behind():
    f = fh.function(lambda x, y: x @ y)
    with pytest.raises(ValueError, match="matmul"):
        f(fh.ones((2, 3)), fh.ones((2, 3)))
    assert (fh.ones(1) + 1).tolist() == [2]
    assert f(fh.ones((1, 1)), fh.ones((1, 1))).tolist() == [[1]]


def test_a_failure_names_the_op_and_its_line(device):
    def pick(x, i):
        return fh.take(x, i)

    line = f"{__file__}:{pick.__code__.co_firstlineno + 1}"
    nested = fh.function(lambda x, i: fh.function(pick)(x, i) + 1)
    with pytest.raises(IndexError, match=f"called at {line}"):
        nested(fh.ones(2), fh.asarray([5])).numpy()
    assert nested(fh.ones(2), fh.asarray([1])).tolist() == [2]


def test_threads_share_one_trace(device):
    total = fh.Variable(0)
    f = fh.function(lambda x: total.assign_add(x))
    one = fh.asarray(1)
    threads = [threading.Thread(target=lambda: [f(one) for _ in range(50)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (int(total), f.trace_count) == (200, 1)


def test_seeding_in_the_body_restarts_the_stream_at_each_call(device):
    def draws(wrap):
        def f():
            before = fh.random.normal()
            fh.random.seed(5)
            return before, fh.random.normal()

        fh.random.seed(1)
        f = wrap(f)
        return [float(x) for _ in range(3) for x in (*f(), fh.random.normal())]

    assert draws(fh.function) == draws(lambda f: f)
    with pytest.raises(fh.errors.UnsupportedError, match="branch or loop"):
        fh.while_loop(lambda i: i < 1, lambda i: fh.random.seed(0) or i + 1, 0)


def test_a_generator_that_the_body_makes_is_as_fresh_as_it_would_be_eagerly():
    kept = {}

    @fh.function
    def f():
        own, lasting = fh.random.Generator(0), kept.setdefault("rng", fh.random.Generator(0))
        looped = fh.while_loop(
            lambda i, *_: i < 2, lambda i, _, last: (i + 1, last, own.normal()), (0, 0.0, 0.0)
        )
        return fh.stack([*looped[1:], lasting.normal()])

    rows = np.stack([f().numpy() for _ in range(4)])
    assert [len(set(column)) for column in rows.T] == [1, 1, 4]
    assert rows[0, 0] != rows[0, 1]


def test_a_custom_op_runs_as_often_as_it_is_called():
    rng = np.random.default_rng(0)
    noisy = fh.register_op("noisy_twin", lambda x: x, lambda xp, x: x + rng.normal(size=x.shape))
    assert fh.function(lambda x: noisy(x) - noisy(x))(fh.zeros(3)).numpy().all()
