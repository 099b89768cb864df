"""`ParallelDevice`."""

import collections

import numpy as np
import pytest

import farhand as fh
from tests.support import PS, W0, W1


@pytest.fixture
def parallel(session):
    return fh.ParallelDevice([W0, W1])


def parts(tensor):
    return [part.tolist() for part in tensor.device.unpack(tensor)]


def test_each_component_computes_on_its_own_device(parallel):
    with parallel:
        y = parallel.pack([[1, 2], fh.asarray([3, 4], device=PS)]) * 10 + parallel.device_ids
    assert (y.shape, parallel.device_ids.dtype) == ((2,), fh.int32)
    assert parts(y) == [[10, 20], [31, 41]]
    assert tuple(part.device for part in parallel.unpack(y)) == parallel.components
    assert "task:1/device:CPU:0: [31 41]" in repr(y)


def test_plain_values_broadcast_and_a_scope_inside_leaves_the_device(parallel):
    plain = fh.asarray([1.0], device=PS)
    with parallel:
        assert parts(plain + np.ones(1) + fh.asarray([1.0]) + 1) == [[4], [4]]
        with fh.device(W1):
            assert (plain + 1).device == fh.find_device(W1)


def test_writes_change_neither_what_was_packed_nor_what_was_unpacked(parallel):
    first = fh.zeros(2, device=W0)
    x = parallel.pack([first, np.ones(2)])
    taken = parallel.unpack(x)[0]
    x[0] += 5
    taken[1] = first[1] = 9
    assert parts(x) == [[5, 0], [6, 1]]


def test_a_component_that_refuses_a_write_in_place_keeps_its_values(parallel):
    x = parallel.pack([np.zeros(2_000_000), np.zeros(2)]) + 0
    x[0] = 1
    for _ in range(3):
        x[1] += 2
    kept = parallel.unpack(x)[0]
    x[5] = 3
    with pytest.raises(IndexError, match="task:1"):
        parts(x.sum())
    assert parts(x[:2]) == [[1, 6]] * 2 and parts(x.sum()) == [10, 7]
    assert float(kept.sum()) == 7


def test_variables_are_separate_on_each_component(parallel):
    with parallel:
        v = fh.Variable(20.0)
    v.assign_add(parallel.pack([3.0, -2.0]))
    assert parts(v) == [23, 18]
    fh.optim.SGD(1.0, momentum=0.5).apply(parallel.pack([1.0, 2.0]), v)
    assert parts(v) == [22, 16]


def test_components_may_differ_in_shape_and_rank(parallel):
    ragged = parallel.pack([np.ones((2, 3)), np.ones((4, 3))])
    assert ragged.shape == (None, 3)
    assert parts(fh.sum(ragged * 2, axis=0)) == [[4] * 3, [8] * 3]
    assert parts(ragged[1:, 0]) == [[1], [1, 1, 1]]
    assert parts(fh.Variable(ragged)[0]) == [[1] * 3] * 2
    mixed = parallel.pack([np.ones(2), np.ones((2, 2))])
    assert parts(fh.sum(mixed + 1)) == [4, 8]


@pytest.mark.parametrize(
    "use",
    [
        lambda x: fh.arange(9)[: x.shape[0]],
        lambda x: fh.sum(x) / x.size,
        lambda x: x.shape[0] == 2,
    ],
)
def test_a_size_that_differs_is_not_a_number(parallel, use):
    with pytest.raises(TypeError, match="differs between the components"):
        use(parallel.pack([np.ones((2, 3)), np.ones((4, 3))]))


def test_ranks_on_one_device_that_disagree_name_the_call():
    with pytest.raises(ValueError, match=r"^all_reduce: the ranks disagree"):
        fh.collectives.all_reduce([fh.ones(2), fh.ones(3)])


def slope(w, x):
    return fh.grad(lambda w: fh.sum(w * x))(w * 1)


def slope_in_a_function(w, x):
    return fh.function(slope)(w, x)


def slope_in_a_loop(w, x):
    return fh.while_loop(lambda i, w: i < 1, lambda i, w: (i + 1, slope(w, x)), (0, w))[1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("f", [slope, slope_in_a_function, slope_in_a_loop])
def test_a_gradient_in_a_function_is_summed_only_for_a_plain_argument(parallel, f):
    x, traced = parallel.pack([1.0, 2.0]), fh.function(f)
    assert parts(traced(parallel.pack([5.0, 5.0]), x)) == [1, 2]
    with pytest.warns(UserWarning, match="runs eagerly"):
        assert float(traced(fh.asarray(5.0), x)) == 3
    with pytest.raises(NotImplementedError, match="all_reduce its gradient"):
        traced.trace(x, x)(fh.asarray(5.0), x)


def test_a_function_trains_a_plain_variable(parallel):
    w = fh.Variable(10.0, device=PS)

    @fh.function(input_signature=[fh.TensorSpec((), fh.float64)])
    def step(x):
        with fh.GradientTape() as tape:
            loss = w * x
        fh.optim.SGD(1.0).apply(tape.gradient(loss, w), w)

    with pytest.warns(UserWarning, match="step runs eagerly"):
        step(parallel.pack([1.0, 2.0]))
    assert float(w) == 7


@pytest.mark.parametrize("rows", [(3, 3), (2, 5)], ids=["even", "uneven"])
def test_a_plain_variable_gets_the_sum_of_the_gradients(parallel, rows):
    rng = np.random.default_rng(0)
    shards = [rng.normal(size=(count, 4)) for count in rows]
    w, b = fh.Variable(rng.normal(size=(4, 2)), device=PS), fh.Variable(np.ones(2))

    def loss(x):
        return fh.mean(fh.tanh(x @ w + b) ** 2 * b)

    with fh.GradientTape(persistent=True) as tape:
        together, apart = loss(parallel.pack(shards)), sum(map(loss, shards))
    for got, wanted, source in zip(
        tape.gradient(together, [w, b]), tape.gradient(apart, [w, b]), [w, b], strict=True
    ):
        assert got.device == source.device
        np.testing.assert_allclose(got.numpy(), wanted.numpy())


def test_both_modes_pass_through_pack_and_unpack_to_second_order(parallel):
    def f(a, b, shared):
        first, second = parallel.unpack(fh.sin(parallel.pack([a, b])) * shared)
        return first * second

    fh.check_gradients(f, [np.array([0.1, 0.2]), np.array([0.3, 0.4]), np.array(2.0)], order=2)


def test_both_modes_work_on_uneven_components(parallel):
    def f(a, b, shared):
        x = parallel.pack([a, b])
        wider = x + parallel.pack([np.ones((4, 2)), np.ones((3, 2))])  # only one side broadcasts
        y = fh.sum(wider, axis=0) * fh.var(fh.concat([x, x + shared]), axis=0)
        first, second = parallel.unpack(fh.sin(x) * y)
        return first * second

    rng = np.random.default_rng(0)
    fh.check_gradients(f, [rng.normal(size=shape) for shape in [(1, 2), (3, 2), 2]], order=2)


def test_nesting(session):
    inner = [fh.ParallelDevice([W0, W1]), fh.ParallelDevice([PS, "/job:localhost"])]
    outer = fh.ParallelDevice(inner)
    scale = fh.Variable(10.0)
    with fh.GradientTape() as tape, outer:
        y = outer.pack([inner[0].pack([1.0, 2.0]), inner[1].pack([3.0, 4.0])]) * scale
    assert [parts(half) for half in outer.unpack(y)] == [[10, 20], [30, 40]]
    assert float(tape.gradient(y, scale)) == 10
    assert [parts(half) for half in outer.unpack(fh.collectives.all_reduce(y))] == [[40, 60]] * 2


def test_collectives_run_among_the_components_and_differentiate(parallel):
    x = parallel.pack([[1.0, 2.0], [3.0, 4.0]])
    with fh.GradientTape() as tape:
        tape.watch(x)
        total = fh.collectives.all_reduce(x * x)
        gathered = fh.collectives.all_gather(total) * (parallel.device_ids + 1)
    assert parts(total) == [[10, 20]] * 2
    assert parts(gathered) == [[10, 20, 10, 20], [20, 40, 20, 40]]
    assert parts(tape.gradient(gathered, x)) == [[12, 24], [36, 48]]


def test_a_traced_function_runs_on_each_component(parallel):
    with parallel:
        total = fh.Variable(0.0)

    @fh.function
    def accumulate(x):
        total.assign_add(x * 2)
        return fh.collectives.all_reduce(total + 1)

    x = parallel.pack([1.0, 2.0])
    assert [parts(accumulate(x)) for _ in range(2)] == [[8, 8], [14, 14]]
    assert parts(total) == [4, 8]


def test_a_traced_function_can_use_the_ids_but_not_pack(parallel):
    x = parallel.pack([10, 20])
    assert parts(fh.function(lambda x: x + parallel.device_ids)(x)) == [10, 21]
    with pytest.raises(NotImplementedError, match="Pack them outside"):
        fh.function(lambda x: parallel.pack([x, x]))(fh.ones(1))


def on_the_device(x):
    with fh.device(x.device):
        return fh.nn.dropout(fh.ones(x.shape))


def in_a_loop(x):
    return fh.while_loop(lambda i, x: i < 1, lambda i, x: (i + 1, fh.nn.dropout(x)), (0, x))[1]


@pytest.mark.parametrize("drop", [fh.nn.dropout, on_the_device, in_a_loop])
@pytest.mark.parametrize("depth", [1, 2], ids=["function", "function in a function"])
def test_dropout_has_another_mask_on_each_component(parallel, drop, depth):
    x = parallel.pack([np.ones(64)] * 2)
    traced = fh.function(drop) if depth == 1 else fh.function(lambda x: fh.function(drop)(x))
    masks = [*parts(traced(x)), *parts(traced(x))]
    assert len(set(map(tuple, masks))) == 4


def test_dropout_is_the_same_eagerly_traced_and_in_the_gradient(parallel):
    x = parallel.pack([np.ones(64), np.ones(64)])
    results = []
    for drop in (fh.nn.dropout, fh.function(fh.nn.dropout)):
        for run in (drop, fh.grad(lambda x, drop=drop: fh.sum(drop(x)))):
            fh.random.seed(0)
            results.append(parts(run(x)))
    assert results == [results[0]] * 4
    assert results[0][0] != results[0][1]
    for first, second in (
        parts(fh.nn.dropout(x, seed=0)),
        parts(fh.random.normal(3, device=parallel)),
    ):
        assert first == second


def test_dropout_has_another_mask_on_each_nested_component(session):
    outer = fh.ParallelDevice([fh.ParallelDevice([W0, W1]), fh.ParallelDevice([W0, W1])])
    dropped = fh.nn.dropout(fh.ones(64, device=outer))
    assert len({tuple(mask) for half in outer.unpack(dropped) for mask in parts(half)}) == 4


def test_each_component_looks_up_its_own_rows_of_a_plain_variable(parallel):
    table = fh.Variable(np.arange(8.0).reshape(4, 2), device=PS)
    ids = parallel.pack([[0], [3, 0]])
    assert parts(table[ids, 1]) == [[1], [7, 1]]
    with fh.GradientTape() as tape, parallel:
        rows = fh.nn.embedding(table, ids)
    assert parts(rows) == parts(table[ids]) == [[[0, 1]], [[6, 7], [0, 1]]]
    gradient = tape.gradient(rows, table)
    assert isinstance(gradient, fh.SparseGradient)
    assert gradient.tolist() == [[2, 2], [0, 0], [0, 0], [1, 1]]


@pytest.mark.parametrize("op", ["sum", "mean", "max", "product"])
def test_collectives_with_uneven_shares_differentiate(parallel, op):
    def f(a, b):
        shares = fh.collectives.reduce_scatter(parallel.pack([a, b]), op)
        first, second = parallel.unpack(fh.collectives.all_gather(fh.sin(shares), size=3))
        return first * second

    fh.check_gradients(f, [np.array([0.1, 0.5, 0.3]), np.array([0.4, 0.2, 0.6])], order=1)


def test_one_components_failure_spares_the_others_and_the_device(parallel):
    inverses = parallel.unpack(fh.linalg.inv(parallel.pack([np.zeros((2, 2)), np.eye(2)])))
    with pytest.raises(np.linalg.LinAlgError, match="task:0"):
        inverses[0].numpy()
    assert inverses[1].tolist() == [[1, 0], [0, 1]]
    assert parts(parallel.device_ids + 1) == [1, 2]


def test_mistakes_name_their_cause(parallel):
    x = parallel.device_ids
    with pytest.raises(ValueError, match="2 components, but got 3"):
        parallel.pack([1, 2, 3])
    with pytest.raises(ValueError, match="already"):
        parallel.pack([x, x])
    with pytest.raises(TypeError, match="int64, float64"):
        parallel.pack([1, 2.0])
    with pytest.raises(ValueError, match="not on"):
        parallel.unpack(fh.ones(1))
    for leave in (x.numpy, lambda: x.to_device(W0)):
        with pytest.raises(NotImplementedError, match="unpack it first"):
            leave()
    with pytest.raises(ValueError, match="are the group"):
        fh.collectives.all_reduce(x, group=[0])
    with pytest.raises(ValueError, match="list of devices"):
        fh.ParallelDevice(W0)
    assert fh.ParallelDevice([W0]).device_ids.tolist() == 0


@pytest.mark.final_losses
def test_it_follows_a_restarted_worker():
    with fh.LocalCluster(2) as cluster, fh.connect(cluster):
        parallel, plain = fh.ParallelDevice([W0, W1]), fh.ones(())
        assert parts(parallel.device_ids + plain) == [1, 2]
        cluster.restart(W1)
        assert parts(parallel.device_ids + plain) == [1, 2]


@pytest.mark.slow
def test_the_example_matches_one_worker_on_the_whole_batch(session):
    from examples.data_parallel import train

    losses, accuracy = train([W0, W1], steps=40)
    np.testing.assert_allclose(losses, train([W0], steps=40)[0], rtol=1e-3)
    assert accuracy > 0.7


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("wrap", [lambda f: f, fh.function], ids=["eager", "traced"])
def test_a_collective_takes_a_dict_of_gradients_but_not_a_list(parallel, wrap):
    with parallel:
        table, scale, unused = (fh.Variable(x) for x in (np.ones((3, 1)), 2.0, 0.0))

    @wrap
    def gradients(ids):
        with fh.GradientTape() as tape:
            loss = fh.sum(table[ids]) * scale
        found = tape.gradient(loss, {"table": table, "layers": [scale, unused]})
        return fh.collectives.all_reduce(found, "mean")

    found = gradients(parallel.pack([[0], [2]]))
    assert list(found) == ["table", "layers"]
    assert parts(found["table"]) == [[[1], [0], [1]]] * 2
    assert (parts(found["layers"][0]), found["layers"][1]) == ([1, 1], None)
    with pytest.raises(ValueError, match="put the list in a dict"):
        wrap(lambda x: fh.collectives.all_reduce([x, x * 2]))(parallel.pack([1.0, 2.0]))
    with pytest.raises(ValueError, match="pass a list of them"):
        fh.collectives.all_reduce({"w": parallel.unpack(scale)})
    with pytest.raises(ValueError, match="pass a list of them"):
        fh.collectives.all_reduce(collections.namedtuple("Ranks", "a b")(*parallel.unpack(scale)))


def test_a_condition_that_the_client_reads_must_agree(parallel):
    f = fh.function(lambda x: fh.cond(x > 0, lambda: x * x, lambda: -x))
    assert parts(fh.grad(f)(parallel.pack([1.0, 2.0]))) == [2, 4]
    with pytest.raises(ValueError, match=r"disagree on the condition: \[True, False\]"):
        fh.grad(f)(parallel.pack([1.0, -2.0]))
    assert parts(fh.function(fh.grad(f))(parallel.pack([1.0, -2.0]))) == [2, -1]


@pytest.mark.parametrize(
    "f",
    [
        lambda table, ids: table[ids],
        lambda table, ids: fh.nn.embedding(table, ids * 1) * 2 + table[[1]],
        lambda table, ids: fh.cond(ids[0] >= 0, lambda: table[ids], lambda: -table[ids]),
    ],
)
def test_a_function_looks_up_rows_of_a_plain_variable(parallel, f):
    table, ids = fh.Variable(np.arange(8.0).reshape(4, 2), device=PS), parallel.pack([[0], [3, 0]])
    assert parts(fh.function(f)(table, ids)) == parts(f(table, ids))
    with fh.GradientTape() as tape:
        rows = fh.function(f)(table, ids)
    assert tape.gradient(rows, table)[0, 0] > 1


def test_a_function_cant_give_a_plain_variable_a_value_for_each_component(parallel):
    total = fh.Variable(0, device=PS)
    with pytest.raises(NotImplementedError, match="Make the variable on the parallel device"):
        fh.function(lambda x: total.assign_add(x * 2))(parallel.device_ids)


def test_components_cant_share_a_variable(parallel):
    for devices in [W0, W0], [parallel, fh.ParallelDevice([PS, W1])]:
        with pytest.raises(ValueError, match="only one variable named 'step'"):
            fh.Variable(0, shared_name="step", device=fh.ParallelDevice(devices))


def test_a_named_tuple_is_one_ranks_entries_and_a_dict_is_not_packed(parallel):
    pair = collections.namedtuple("Pair", "w b")
    totals = fh.collectives.all_reduce(pair(parallel.pack([1, 2]), parallel.pack([10, 20])))
    assert (parts(totals.w), parts(totals.b)) == ([3, 3], [30, 30])
    with pytest.raises(TypeError, match="a list in the components' order"):
        parallel.pack({0: 5.0, 1: 6.0})


def test_a_dict_with_variables_for_keys_is_reduced_in_its_own_order(parallel, monkeypatch):
    monkeypatch.setattr(fh.Variable, "__repr__", lambda _: pytest.fail("ranks differ in this"))
    gradients = {fh.Variable(0.0): parallel.pack([1.0, n]) for n in (2.0, 3.0)}
    assert list(map(parts, fh.collectives.all_reduce(gradients).values())) == [[3, 3], [4, 4]]
