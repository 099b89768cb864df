"""What loops over elements, slices and masks cost, and that they give what NumPy does."""

import sys

import numpy as np
import pytest

import farhand as fh
from farhand._remote.link import Link
from farhand._tensor.shortcuts import REDUCTIONS, UFUNCS, UPDATES
from farhand_core.dtypes import BUILTIN
from farhand_core.ops.base.plan import Plan
from farhand_core.ops.base.registry import OPS, OpDef
from farhand_core.ops.outlines import goes_by_outline
from farhand_core.specs import TensorSpec
from farhand_core.transfer import wire
from farhand_server.execution.families import Families
from farhand_server.execution.readers import reader
from tests.marks import in_rounds
from tests.oracle import assert_same, pick
from tests.support import W0


@pytest.fixture
def remote(session):
    fh.set_default_device(W0)


def calls_of(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)

    def spy(*args, **options):
        calls.append(args)
        return real(*args, **options)

    monkeypatch.setattr(owner, name, spy)
    return calls


def random_key(rng, shape):
    def bound(size):
        return None if rng.random() < 0.4 else int(rng.integers(-size - 1, size + 2))

    key = []
    for size in shape[: rng.integers(len(shape) + 1)]:
        if size and rng.random() < 0.35:
            key.append(pick(rng, [int, np.int32])(rng.integers(-size, size)))
        else:
            key.append(slice(bound(size), bound(size), pick(rng, [None, None, 1, -1, 2, -2])))
        if rng.random() < 0.1:
            key.append(None)
    return (*key, ...) if rng.random() < 0.2 else tuple(key)


@in_rounds(200, 600)
def test_slices_of_slices_are_read_and_written_as_in_numpy(device, rounds):
    rng = np.random.default_rng(0)
    for _ in range(rounds):
        theirs = rng.random(rng.integers(1, 7, rng.integers(1, 4)))
        roots = ours, theirs = fh.asarray(theirs), theirs
        first = pick(rng, [lambda x: x, lambda x: x, lambda x: x.T, lambda x: x.reshape(-1)])
        ours, theirs = first(ours), first(theirs)
        for _ in range(rng.integers(3)):
            key = random_key(rng, theirs.shape)
            if isinstance(theirs[key], np.ndarray):
                ours, theirs = ours[key], theirs[key]
        key = random_key(rng, theirs.shape)
        value = rng.random(theirs[key].shape[rng.integers(2) :])
        before = ours[key]
        for x, given in (ours, fh.asarray(value)), (theirs, value):
            x[key] = given
            x[key] *= 3
            x[key] -= given
            x[key] += x[key]
        assert before.shape == theirs[key].shape
        assert_same(ours[key], theirs[key])
        assert_same(*roots)


def test_a_key_that_has_changed_is_not_taken_for_the_old_one(device):
    x, start, stop = fh.arange(4), np.array(0), np.array(1)
    key = slice(start, stop)
    first = x[key]
    start += 2
    stop += 2
    x[key] = first
    assert x.tolist() == [0, 1, 0, 3]


def triangular(A, v, rows):
    for i in rows:
        A[i, :i] -= 0.5 * v[:i]
        A[i, i] += A[i, :i] @ A[:i, i] + np.sum(v[i:])
        A[:i, 0] = np.sqrt(v[:i])


def test_a_new_length_costs_no_shape_rule_and_no_template(remote, monkeypatch):
    matrix, vector = np.ones((60, 60)), np.arange(60.0)
    A, v = fh.asarray(matrix), fh.asarray(vector)
    triangular(A, v, range(4))
    inferences = calls_of(monkeypatch, OpDef, "result_specs")
    commands = calls_of(monkeypatch, Link, "submit")
    triangular(A, v, range(4, 59))
    assert inferences == commands == []
    triangular(matrix, vector, range(59))
    assert_same(A, matrix, rtol=1e-12)


def operand_shapes(op, m, n):
    if op.name == "scatter":
        return [[(m, n), (n,), (m,)]]
    if op.name == "gather":
        return [[(m, n), (n,)]]
    if op.name == "matmul":
        return [[(m, n), (n,)], [(m,), (m,)], [(m, n), (n, m)]]
    return [[(m, n), (n,), (m, 1)][:count] for count in (1, 2, 3)]


@pytest.mark.parametrize(
    "op", [op for op in OPS.values() if goes_by_outline(op, {})], ids=lambda op: op.name
)
def test_a_small_plan_serves_other_sizes(op):
    rng, tried = np.random.default_rng(0), 0
    options = [{}, {"axis": 0}, {"axis": 1, "keepdims": True}, {"dtype": np.dtype("f4")}]
    options += [{"axes": (1, 0)}, {"pattern": ("index",)}]
    options += [{"pattern": ("index",), "path": (), "accumulate": False}]
    for first, second in zip(operand_shapes(op, 3, 5), operand_shapes(op, 40, 2), strict=True):
        for attrs, dtype in [(one, dtype) for one in options for dtype in ("f8", "i4", "?")]:
            specs = [[TensorSpec(shape, dtype) for shape in shapes] for shapes in (first, second)]
            try:
                known, fresh = (Plan(op, operands, attrs, np) for operands in specs)
            except (fh.errors.FarhandError, TypeError):
                continue
            if not known.results[0].known:
                continue
            signatures = [tuple(y for x in each for y in (x.shape, x.dtype)) for each in specs]
            families = Families()
            families.add(signatures[0], op, attrs, known, known.run)
            arrays = [rng.integers(1, 4, shape).astype(dtype) for shape in second]
            with np.errstate(all="ignore"):
                (ours,), (theirs,) = families.get(signatures[1])(arrays), fresh.run(arrays)
            np.testing.assert_array_equal(ours, theirs, strict=True)
            tried += 1
    assert tried or op.name == "round_decimals"


def test_a_shared_plan_still_refuses_sizes_that_differ_and_reserves_for_large_results():
    def signature(*shapes):
        return tuple(item for shape in shapes for item in (shape, fh.float64))

    families = Families()
    for shapes in [(3,), (3,)], [(3, 1), (4,)]:
        plan = Plan(OPS["add"], [TensorSpec(shape, "f8") for shape in shapes], {}, np)
        families.add(signature(*shapes), OPS["add"], {}, plan, plan.run)
    assert families.get(signature((7,), (7,))) and families.get(signature((7, 1), (8,)))
    assert families.get(signature((7,), (8,))) is None
    assert families.get(signature((7000, 1), (8000,))) is None


def test_bounds_of_any_width_are_read():
    ints = [3, -(1 << 63), 1 << 70, 4]
    words = iter([word for one in ints for word in wire.SCALAR_WRITERS[int](one)] + [9])
    read = reader((wire.OPERAND_KINDS[int],) * 4)
    assert (read(words, {}), list(words)) == ((ints, ()), [9])


def test_a_view_that_is_only_written_through_is_never_taken(remote, session):
    x = fh.zeros((4, 6))
    before = session.stats(W0).ops_executed
    x.reshape(-1)[5] = 1
    x.T[1:][0] += 2
    assert session.stats(W0).ops_executed - before == 2


def test_a_tape_sees_a_view_that_was_made_before_it_and_not_read(device):
    x = fh.arange(4.0)
    tail = x[1:]
    with fh.GradientTape() as tape:
        tape.watch(x)
        with tape.stop_recording():
            tail.numpy()
        y = fh.sum(tail * 2)
    assert tape.gradient(y, x).tolist() == [0, 2, 2, 2]


def masked(x, y):
    for _ in range(3):
        mask = x > x.mean()
        x[mask] = np.sqrt(x[mask]) * y[mask] + 1
        x[mask] *= 0.5
        x[mask] -= y[mask]
        y[np.nonzero(mask)] += x[mask].astype(np.float32).sum()
        y[0] = np.mean(abs(x[mask][x[mask] > x.min()])) + np.dot(x[mask], y[mask]) + y[mask].max()
        x[mask] = np.where(y[mask] > 2, 0.9, x[mask])


def test_masks_need_no_wait(remote, monkeypatch):
    arrays = np.random.default_rng(0).random((2, 5, 4))
    tensors = [fh.asarray(array) for array in arrays]
    requests = calls_of(monkeypatch, Link, "request")
    masked(*tensors)
    assert requests == []
    masked(*arrays)
    for tensor, array in zip(tensors, arrays, strict=True):
        assert_same(tensor, array, rtol=1e-6)


def test_a_size_is_asked_for_once(remote, monkeypatch):
    x = fh.arange(12).reshape(6, 2)
    requests = calls_of(monkeypatch, Link, "request")
    rows = x[x[:, 0] > 4] + 1
    assert (rows.ndim, rows.dtype, requests) == (2, fh.int64, [])
    assert (rows.shape, len(rows), rows[1:].shape, len(requests)) == ((3, 2), 3, (2, 2), 1)


def test_sizes_that_turn_out_to_differ_fail_at_their_line(remote):
    x = fh.arange(6.0)
    wrong, line = x[x > 1] + x[x > 2], sys._getframe().f_lineno
    with pytest.raises(ValueError, match=rf"(?s)\(4,\) and \(3,\).*test_loops.py:{line}"):
        wrong.sum().item()
    with pytest.raises(ValueError, match="max"):
        x[x > 9].max().item()
    x[x > 1] = x[x > 2]
    with pytest.raises(ValueError, match="skipped"):
        x.numpy()
    assert x.tolist() == [0, 1, 2, 3, 4, 5]


def test_an_update_cannot_stretch_a_size_that_is_not_known_yet(remote):
    x = fh.arange(6.0)
    last = x[x > 4]
    last += x
    with pytest.raises(ValueError, match="broadcast"):
        last.numpy()
    assert last.tolist() == [5]


def test_offsets_are_fetched_together_and_follow_writes(remote, monkeypatch):
    starts, x = fh.arange(0, 41, 2), fh.arange(40)
    requests = calls_of(monkeypatch, Link, "request")
    parts = [x[starts[i] : starts[i + 1]] for i in range(20)]
    assert len(requests) == 2
    assert fh.concat(parts).tolist() == list(range(40))
    old = starts[3]
    starts[3] = 7
    assert [len(range(n)) for n in (old, starts[3], starts[3], starts[3])] == [6, 7, 7, 7]


@pytest.mark.parametrize("function", [*UFUNCS, *REDUCTIONS], ids=lambda f: f.__name__)
def test_shortcuts_do_what_numpy_does(function):
    arrays = np.random.default_rng(0).integers(1, 4, (getattr(function, "nin", 1), 2, 2))
    with np.errstate(all="ignore"):
        assert_same(function(*map(fh.asarray, arrays)), function(*arrays), rtol=1e-12)


def test_a_ufunc_with_its_operand_as_out_updates_it(device):
    def update(x):
        row = x[1]
        assert np.add(x, 2, out=x) is x and np.multiply(row, x[0], row) is row
        np.subtract(1, x, out=x)
        np.divide(x, x, out=x)
        return row

    assert_same(update(fh.arange(6.0).reshape(2, 3)), update(np.arange(6.0).reshape(2, 3)))
    counts = fh.arange(3)
    with pytest.raises(TypeError):
        np.add(counts, 0.5, out=counts)


def test_numpy_scalars_promote_as_in_numpy():
    for dtype in BUILTIN.values():
        array = np.ones(2, dtype)
        for scalar in [kind.type(3) for kind in BUILTIN.values()]:
            for function in np.add, np.divide, np.less:
                assert_same(function(fh.asarray(array), scalar), function(array, scalar))
                assert_same(function(scalar, fh.asarray(array)), function(scalar, array))


@pytest.mark.parametrize("dtype", [np.bool_, np.int8])
def test_narrow_tensors_that_differ_only_in_size_get_their_own_results(device, dtype):
    for size in (50_000, 60_000, 7, 45_000):
        array = (np.arange(size) % 3).astype(dtype)
        x = fh.asarray(array)
        np.testing.assert_array_equal((x & x[::-1]).numpy(), array & array[::-1], strict=True)
        np.testing.assert_array_equal((x & x).numpy(), array, strict=True)
        assert int(x.sum()) == array.sum()


@pytest.mark.parametrize("ufunc", sorted(UPDATES, key=str), ids=lambda ufunc: ufunc.__name__)
def test_each_ufunc_that_updates_gives_what_numpy_does(device, ufunc):
    def update(x):
        ufunc(x, x.T, out=x)
        for i in range(3):
            row = x[i, : i + 1]
            ufunc(row, 5, out=row)
        return x

    values = np.arange(1, 10, dtype=float if ufunc is np.divide else int).reshape(3, 3)
    assert_same(update(fh.asarray(values)), update(values.copy()))


def test_small_results_are_counted_while_they_or_their_views_live(remote, session):
    x = fh.ones(512)
    session.sync()
    before = session.stats(W0)
    kept = [(x + x)[:1] for _ in range(150)]
    sums = [view + 1 for view in kept]
    del sums
    session.sync()
    after = session.stats(W0)
    assert after.live_bytes - before.live_bytes == 150 * x.nbytes
    assert after.ops_executed - before.ops_executed == 450


@pytest.mark.parametrize("size", [8, 20_000])
def test_a_write_that_has_run_often_still_spares_a_shared_value(remote, size):
    x, earlier = fh.zeros(size), []
    for i in range(8):
        if i > 4:
            earlier.append(fh.Tensor(x[:8].handle))
        x[i] = 1.0
    assert [int(each.sum()) for each in (*earlier, x)] == [5, 6, 7, 8]


def test_an_op_that_has_run_often_still_fails_at_its_line(remote):
    x = fh.arange(4.0)
    indices = [fh.asarray([position]) for position in (0, 1, 2, 9, 3)]
    parts, line = [x[index] for index in indices], sys._getframe().f_lineno
    with pytest.raises(IndexError, match=f"test_loops.py:{line}"):
        parts.pop(3).numpy()
    assert [part.item() for part in parts] == [0, 1, 2, 3]
