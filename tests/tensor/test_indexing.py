import operator
import types

import numpy as np
import pytest

import farhand as fh
from farhand_core.ops.gathers import GATHER
from tests.marks import in_rounds
from tests.oracle import (
    assert_same,
    check,
    pick,
    random_array,
    random_axis,
    random_cases,
    random_shape,
)
from tests.random_keys import advanced_key, basic_key
from tests.support import W0, W1

pytestmark = pytest.mark.usefixtures("device")


def assigned(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def added_at(x, key, value):
    x = x.copy()
    np.add.at(x, key, value)
    return x


def random_value(rng, x, key):
    """Returns something that broadcasts to `x[key]`."""
    try:
        shape = x[key].shape
    except IndexError:
        return 1
    if rng.random() < 0.2:
        return 1
    shape = [pick(rng, [size, size, 1]) for size in shape[rng.integers(len(shape) + 1) :]]
    return random_array(rng, shape, x.dtype)


@pytest.mark.parametrize("random_key", [basic_key, advanced_key])
@in_rounds(120, 300)
def test_reads_match_numpy(random_key, rounds):
    for rng, dtype in random_cases(rounds):
        x = random_array(rng, random_shape(rng), dtype)
        key = random_key(rng, x.shape)
        check(operator.getitem, operator.getitem, x, key)
        check(lambda x, key=key: x[key], lambda x, key=key: x[key], x)


@pytest.mark.parametrize("random_key", [basic_key, advanced_key])
@in_rounds(120, 300)
def test_writes_match_numpy(random_key, rounds):
    for rng, dtype in random_cases(rounds, seed=1):
        x = random_array(rng, random_shape(rng), dtype)
        key = random_key(rng, x.shape)
        value = random_value(rng, x, key)
        check(assigned, assigned, x, key, value)

        def with_host_key(x, key=key, value=value):
            return assigned(x, key, value)

        check(with_host_key, with_host_key, x)


def test_accumulating_writes_match_numpy():
    for rng, _ in random_cases(150, seed=2):
        x = random_array(rng, random_shape(rng, min_ndim=1))
        key = advanced_key(rng, x.shape)
        check(added_at, added_at, x, key, random_value(rng, x, key))


def test_take_matches_numpy():
    for rng, dtype in random_cases(60):
        x = random_array(rng, random_shape(rng, min_ndim=1, min_size=1), dtype)
        indices = rng.integers(-2, 2, random_shape(rng, max_ndim=2, min_size=1))
        check(fh.take, np.take, x, np.asarray(indices), axis=random_axis(rng, x.ndim))
        check(fh.take, np.take, x, [0, -1])


def test_take_along_axis_matches_numpy():
    for rng, dtype in random_cases(60):
        x = random_array(rng, random_shape(rng, min_ndim=1, min_size=1), dtype)
        indices = rng.integers(-1, 2, [pick(rng, [size, 1, 3]) for size in x.shape])
        check(fh.take_along_axis, np.take_along_axis, x, indices, axis=random_axis(rng, x.ndim))


@pytest.mark.parametrize(
    "key",
    [
        3,
        -4,
        (0, 0, 0),
        (..., ...),
        1.0,
        "a",
        [0, 3],
        [0.0],
        np.array([0.5]),
        [True, False],
        ([0, 1], [0, 1, 2]),
        {0: 1},
        2**70,
    ],
    ids=repr,
)
def test_a_bad_key_raises_at_the_call_and_loses_nothing(key):
    x = fh.ones((3, 4))
    with pytest.raises(IndexError):
        x[key]
    with pytest.raises(IndexError):
        x[key] = 0
    assert_same(x, np.ones((3, 4)))


def test_bad_slices_raise_what_numpy_does():
    x = fh.ones(3)
    with pytest.raises(ValueError, match="step"):
        x[::0]
    with pytest.raises(TypeError):
        x[0.5:]


@pytest.mark.parametrize("key", [0, slice(None), [0, 1], np.array([True, True, False])], ids=repr)
@pytest.mark.parametrize(
    ("value", "error"),
    [
        (300, OverflowError),
        ([-1], OverflowError),
        (float("nan"), ValueError),
        (1j, TypeError),
        ("1", TypeError),
        (None, TypeError),
        (np.ones(5), ValueError),
    ],
    ids=repr,
)
def test_a_bad_value_raises_at_the_call_and_loses_nothing(key, value, error):
    x = fh.ones(3, dtype=fh.uint8)
    with pytest.raises(error):
        x[key] = value
    assert_same(x, np.ones(3, np.uint8))


def test_a_tensor_index_out_of_range_is_an_index_error():
    with pytest.raises(IndexError, match="out of bounds"):
        fh.arange(3)[fh.asarray([1, 3])].numpy()


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("x[fh.asarray([0, 9])] = 5", IndexError),
        ("x[fh.asarray([0, 9])] += 5", IndexError),
        ("x[fh.asarray(9)] = 5", IndexError),
        ("x[fh.asarray(9)][0] += 5", IndexError),
        ("x.T[0, fh.asarray([0, 9])] = 5", IndexError),
        ("np.add.at(x, fh.asarray([0, 9]), 5)", IndexError),
        ("x[x > 1] = [7, 8]", ValueError),
        ("x[x[:, 0] >= 0, x[0] >= 0] = 5", IndexError),
        ("x **= fh.asarray([2, 2, -1])", ValueError),
        ("x[1:] **= fh.asarray([2, 2, -1])", ValueError),
    ],
)
def test_a_write_that_fails_on_its_values_raises_by_the_next_read_and_loses_nothing(
    statement, error
):
    original = np.arange(6).reshape(2, 3)
    x = fh.asarray(original)
    row = x[0]
    with pytest.raises(error):
        exec(statement, {"fh": fh, "np": np, "x": x})
        x.numpy()
    assert_same(x, original)
    x[0, 0] = 4
    assert row.tolist() == [4, 1, 2]


def test_kernels_check_bounds_for_an_array_module_that_would_wrap_around():
    class Unchecked(np.ndarray):
        def __getitem__(self, key):
            return "selected"

    def gather(columns):
        x, mask = np.zeros((2, 2, 5)).view(Unchecked), np.eye(2, dtype=bool)
        pattern = (None, "index", "index")
        return GATHER.kernel(types.SimpleNamespace(), x, mask, np.array(columns), pattern=pattern)

    assert gather([4, -5]) == "selected"
    with pytest.raises(IndexError, match="axis 2 with size 5"):
        gather([0, 5])


def test_data_from_this_process_is_not_a_copy_between_devices(session):
    session.copy_policy = "explicit"
    x = fh.zeros(3, device=W1)
    x[[0, 2]] = np.array([1, 2])
    assert (np.ones(2) + x[[2, 0]] * [2, 1]).tolist() == [5, 2]


def test_keys_of_other_types():
    x = np.arange(12).reshape(3, 4)
    tensor = fh.asarray(x)
    for key in (np.int8(1), True, False, [], range(2), ((0, 1), (1, 2)), np.uint64(2)):
        assert_same(tensor[key], x[key])
    assert_same(tensor[[fh.asarray(2), 0]], x[[2, 0]])
    assert_same(tensor[fh.asarray(1) :], x[1:])


def test_a_large_numpy_mask():
    x = np.arange(1 << 21, dtype=np.int32)
    assert_same(fh.asarray(x)[x % 1000 == 0], x[::1000])


def test_a_tensor_can_be_its_own_index_and_value():
    x = fh.asarray([2, 0, 1])
    x[x] = x[::-1]
    assert x.tolist() == [0, 2, 1]


def test_writes_do_not_wait_for_values():
    fh.set_default_device(W0)
    x = fh.arange(4.0)
    failed = x[fh.asarray([0, 1, 2, 9])]
    # A call that waited for the mask would meet its error.
    x[failed > 0] = 0
    with pytest.raises(IndexError):
        x.numpy()


def test_a_write_stays_where_the_tensor_lives():
    x = fh.zeros(4)
    with fh.device(W1):
        x[fh.asarray([0, 3])] = fh.asarray([1.0, 2.0])
        x[1:3] += 5
    assert x.device == fh.zeros(1).device
    assert x.tolist() == [1, 5, 5, 2]
