import operator
import threading

import numpy as np
import pytest

import farhand as fh
from tests.marks import slow
from tests.oracle import assert_same, pick, random_array, random_axes, random_cases, random_shape
from tests.random_keys import advanced_key, basic_key
from tests.support import W0

pytestmark = pytest.mark.usefixtures("device")


def random_view(rng, shape):
    """Returns a function of a namespace and an array of `shape`, which may give a view."""
    ndim, key = len(shape), basic_key(rng, shape)
    order, axes = tuple(rng.permutation(ndim).tolist()), random_axes(rng, ndim)
    split = rng.integers(ndim + 1)
    merged = (int(np.prod(shape[:split])), *shape[split:])
    return pick(
        rng,
        [
            lambda xp, x: x[key],
            lambda xp, x: x[key],
            lambda xp, x: x.T,
            lambda xp, x: xp.permute_dims(x, order),
            lambda xp, x: xp.moveaxis(x, axes, tuple(range(len(axes)))),
            lambda xp, x: xp.reshape(x, merged),
            lambda xp, x: xp.reshape(x, shape[::-1]),
            lambda xp, x: xp.flip(x, axis=axes) if ndim else x,
            lambda xp, x: xp.expand_dims(x, axis=-1),
            lambda xp, x: xp.squeeze(x),
            lambda xp, x: x.real,
            lambda xp, x: x.imag if x.dtype.kind == "c" else x.copy(),
        ],
    )


def write_to_both(rng, target, source):
    """Makes one random write to a tensor and to its array, perhaps from another such pair."""
    shape, dtype = target[1].shape, target[1].dtype
    key = pick(rng, [basic_key, advanced_key])(rng, shape)
    try:
        selected = target[1][key].shape
    except IndexError:
        return
    values = (random_array(rng, selected, dtype),) * 2
    # NumPy doesn't promise to see that a value overlaps the target of an advanced write.
    if source[1].shape == selected and source[1].dtype == dtype:
        values = source[0], source[1].copy()
    kind = rng.integers(4)
    for x, value in zip(target, values, strict=True):
        if kind == 0:
            x[key] = value
        elif kind == 1:
            x[key] -= value
        elif kind == 2:
            x[key] = 3
        else:
            x += 1


@pytest.mark.parametrize("seed", [0, 1, slow(2), slow(3)])
def test_random_views_and_writes_match_numpy(seed):
    for number in range(25):
        rng = np.random.default_rng([seed, number])
        shape = random_shape(rng, min_ndim=1, min_size=2)
        array = random_array(rng, shape, pick(rng, [fh.int64, fh.float32, fh.complex128]))
        pairs = [(fh.asarray(array), array)]
        for _ in range(30):
            tensor, array = pair = pick(rng, pairs)
            action = rng.random()
            if action < 0.4:
                view = random_view(rng, array.shape)
                pairs.append((fh.asarray(view(fh, tensor)), np.asarray(view(np, array))))
            elif action < 0.85:
                write_to_both(rng, pair, pick(rng, pairs))
            elif action < 0.95:
                assert_same(tensor, array)
            elif len(pairs) > 1:
                del pairs[rng.integers(len(pairs))]
        for pair in pairs:
            assert_same(*pair)


def test_writes_go_through_chains_of_views():
    x = fh.zeros((2, 3))
    x[0][1] = 1
    row = x[1]
    row += 2
    x.T[2][0] = 3
    fh.unstack(x, axis=1)[0][0] = 4
    for each in x:
        each *= 10
    assert x.tolist() == [[40, 10, 30], [20, 20, 20]]
    assert row.tolist() == [20, 20, 20]


@pytest.mark.parametrize(
    "statement",
    [
        "row = x[i]; row += 1",
        "x[i][0] = 7",
        "x[i] += x[0]",
        "x[:, j][::2] = 0",
        "x[i, ..., 1:][[0, 1]] = -1",
        "x.T[j].reshape(3, 1)[0] = 5",
        "x[i].reshape(2, 2)[j] *= 2",
        "row = x[i]; x *= 2; x[0] = row",
        "np.take(x, i, axis=0)[0] = 7",
        "x[i, j], x[0, 0] = x[0, 0], x[i, j]",
    ],
)
def test_the_result_of_argmax_indexes_like_an_int(statement):
    expected = np.arange(12.0).reshape(3, 4)
    actual = fh.asarray(expected)
    for x in actual, expected:
        exec(statement, {"np": np, "x": x, "i": x[:, 0].argmax(), "j": x[0, :2].argmax()})
    assert_same(actual, expected)


def test_split_gives_views():
    x = fh.zeros((1, 4))
    np.split(x, 2, axis=1)[1][...] = 1
    assert x.tolist() == [[0, 0, 1, 1]]
    with pytest.raises(ValueError, match="3 equal sections"):
        np.split(x, 3, axis=1)


def test_a_row_of_a_variable_at_a_tensor_index_is_read_only():
    with pytest.raises(ValueError, match="read-only"):
        fh.Variable(np.zeros((2, 2)))[fh.asarray(1)][0] = 1


def test_elements_swap():
    x = fh.asarray([1, 2])
    x[0], x[1] = x[1], x[0]
    assert x.tolist() == [2, 1]


def test_overlapping_operands_are_read_first():
    x = fh.arange(4).reshape(2, 2)
    x += x.T
    flat = x.ravel()
    flat[1:] = flat[:-1]
    assert x.tolist() == [[0, 0], [3, 3]]


def test_a_write_changes_no_handle_and_no_result():
    x = fh.zeros(3)
    before, copy, cast = fh.Tensor(x.handle), x.copy(), x.astype(fh.float64)
    flat, tiled, joined = x.flatten(), fh.tile(x, 1), fh.concat([x])
    x[0] = 1
    x += 1
    for other in before, copy, cast, flat, tiled, joined:
        assert_same(other, np.zeros(3))
        other[1] = 7
    assert x.tolist() == [2, 1, 1]


def test_reshape_copies_only_when_it_must_or_may():
    x = fh.arange(6).reshape(2, 3)
    with pytest.raises(ValueError, match="needs a copy"):
        fh.reshape(x.T, (6,), copy=False)
    fh.reshape(x.T, (6,))[0] = 9
    fh.reshape(x, (6,), copy=True)[1] = 9
    fh.reshape(x[:, ::2], (2, 1, 2), copy=False)[1] = 8
    assert x.tolist() == [[0, 1, 2], [8, 4, 8]]


def test_a_broadcast_view_is_read_only_and_sees_writes():
    x = fh.zeros(2)
    wide = fh.broadcast_to(x, (2, 2))
    for write in (
        lambda: operator.setitem(wide, 0, 1),
        lambda: operator.setitem(wide[0], [0], 1),
        lambda: operator.iadd(wide, 1),
    ):
        with pytest.raises(ValueError, match="read-only"):
            write()
    x[1] = 5
    assert wide.tolist() == [[0, 5], [0, 5]]


def test_parts_of_complex_values_can_be_assigned():
    z = fh.zeros(2, dtype=fh.complex64)
    z.real = [1, 2]
    z.imag[0] = 3
    assert z.tolist() == [1 + 3j, 2]


def test_slices_of_slices_are_merged_into_the_right_one():
    for rng, _ in random_cases(200):
        array = random_array(rng, random_shape(rng, min_size=3))
        tensor = fh.asarray(array)
        ours, theirs = tensor, array
        for _ in range(3):
            key = basic_key(rng, theirs.shape)
            ours, theirs = ours[key], np.asarray(theirs[key])
        ours += 100
        theirs += 100
        assert_same((tensor, ours), (array, theirs))


@pytest.mark.parametrize("last", ["x[x[:, 0].argmax()]", "np.broadcast_to(x, (1, 2, 3))"])
@pytest.mark.parametrize("length", range(4))
def test_a_chain_of_any_length_can_end_in_a_view_that_does_not_fold(last, length):
    results = []
    for x in fh.arange(6), np.arange(6):
        x = x.reshape(2, 3)[:][None][0]
        for _ in range(length):
            x = x.T[:].T[:]
        results.append(eval(last))
    assert_same(*results)


def test_a_long_chain_of_views_of_a_variable_folds_too():
    expected = np.zeros((30, 30))
    v = fh.Variable(expected)
    for rest in v, expected:
        for _ in range(29):
            rest = rest[1:, ::-1].T
            rest += 1
        if isinstance(rest, fh.Tensor):
            assert rest._place.step.depth < 8
    assert_same(v.read(), expected)


def test_a_write_through_a_long_chain_of_views_takes_no_more_ops(session):
    x = fh.zeros((200, 200), device=W0)
    rest = x
    before = session.stats(W0).ops_executed
    for _ in range(199):
        rest = rest[1:, 1:]
        rest += 1
    assert x[-1, -2:].tolist() == [198, 199]
    assert session.stats(W0).ops_executed - before < 5 * 200


def test_threads_lose_none_of_each_others_writes():
    x = fh.zeros((4, 2))
    total = x[:, 1]

    def work(row):
        for _ in range(100):
            x[row, :1] += 1
            operator.iadd(total, 1)

    threads = [threading.Thread(target=work, args=(row,)) for row in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert x.tolist() == [[100, 400]] * 4
