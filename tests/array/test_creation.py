import array
import collections
import datetime
import tracemalloc

import numpy as np
import pytest

import farhand as fh
from tests.oracle import (
    ALL_DTYPES,
    assert_same,
    check,
    pick,
    random_array,
    random_cases,
    random_shape,
)
from tests.support import W0, W1

LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.T,
    "strided": lambda x: x[::-1, ::2],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "big-endian": lambda x: x.view(x.dtype.newbyteorder()),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_asarray_takes_any_layout(device, layout):
    rng = np.random.default_rng(0)
    for dtype in ALL_DTYPES:
        if not (dtype == fh.bfloat16 and layout == "big-endian"):
            x = LAYOUTS[layout](random_array(rng, (3, 4), dtype))
            assert_same(fh.asarray(x), x.astype(dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [None, fh.float64])
@pytest.mark.sampled
def test_asarray_makes_no_whole_copy_on_the_client(session, layout, dtype, monkeypatch):
    monkeypatch.setattr("farhand._remote.recovery.uploads.MEMORY_BYTES", 0)  # as if it were larger
    x = LAYOUTS[layout](np.zeros((4096, 4096), np.float32))
    tracemalloc.start()
    try:
        tensor = fh.asarray(x, dtype=dtype, device=W0)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 2
    assert tensor[-1, -1] == 0


@pytest.mark.parametrize(
    "data",
    [True, 1, 2**63, 0.5, 1j, [], [[]], [1, 2.5], ((1,), (2,)), range(3), np.float32(1)],
    ids=repr,
)
def test_asarray_of_python_data(device, data):
    check(fh.asarray, np.asarray, data)
    check(fh.asarray, np.asarray, data, dtype=fh.complex64)


def test_asarray_of_other_containers(device):
    assert_same(fh.asarray(array.array("h", [1, 2])), np.array([1, 2], np.int16))
    assert_same(fh.asarray(collections.deque([1, 2])), np.array([1, 2]))
    assert_same(fh.asarray([2**70], dtype=fh.float64), np.array([2.0**70]))
    assert_same(fh.asarray([2**64 - 1, 1], dtype=fh.uint64), np.array([2**64 - 1, 1], np.uint64))
    assert_same(fh.asarray(np.ones(1, np.longdouble), dtype=fh.float32), np.ones(1, np.float32))


def test_asarray_copies_its_source(device):
    source = np.zeros(3)
    tensor = fh.asarray(source)
    source[0] = 1
    tensor.numpy()[1] = 1
    assert_same(tensor, np.zeros(3))
    with pytest.raises(ValueError, match="copy"):
        fh.asarray(source, copy=False)


@pytest.mark.parametrize("dtype", [None, fh.float64])
@pytest.mark.parametrize(
    ("data", "error", "words"),
    [
        ([[1], [1, 2]], ValueError, "inhomogeneous"),
        ("1.5", TypeError, "strings"),
        (["1", 2], TypeError, "strings"),
        (np.array(["1"]), TypeError, "strings"),
        (None, TypeError, "NoneType"),
        ([1, None], TypeError, "NoneType"),
        ({1, 2}, TypeError, "set"),
        ((x for x in "a"), TypeError, "generator"),
        (datetime.date(2020, 1, 1), TypeError, "date"),
        (np.array(["2020"], "datetime64[Y]"), TypeError, "datetime64"),
        (np.zeros(1, [("a", int)]), TypeError, "can't hold"),
        (np.ma.masked_array([1], [True]), TypeError, "mask"),
        ([[np.ma.masked_array([1], [True])]], TypeError, "mask"),
        ([1.0, np.ma.masked], TypeError, "mask"),
    ],
)
def test_asarray_refuses_what_would_come_out_wrong(data, dtype, error, words):
    with pytest.raises(error, match=words):
        fh.asarray(data, dtype=dtype)


def test_asarray_refuses_to_drop_part_of_a_number():
    for data, dtype in (2**70, None), ([300], fh.uint8), (-1, fh.uint64):
        with pytest.raises(OverflowError):
            fh.asarray(data, dtype=dtype)
    for data in 1j, np.ones(2, complex), fh.asarray(1j):
        with pytest.raises(TypeError, match="imaginary"):
            fh.asarray(data, dtype=fh.float64)


def test_asarray_of_a_tensor(device):
    x = fh.ones(2, device=W1)
    assert fh.asarray(x) is x
    assert fh.asarray(x, dtype=fh.float64, device=W1, copy=False) is x
    assert fh.asarray(x, dtype=fh.int8).device == x.device
    moved = fh.asarray(x, dtype=fh.int8, device=device)
    assert (moved.device, moved.dtype) == (device, fh.int8)
    fh.asarray(x, copy=True)[0] = 5
    assert x.tolist() == [1, 1]
    for change in {"dtype": fh.int8}, {"device": device}:
        with pytest.raises(ValueError, match="needs a copy"):
            fh.asarray(x, copy=False, **change)


def test_lists_of_tensors_are_joined_where_the_tensors_are(device):
    x = fh.arange(2, device=W1)
    joined = fh.asarray([x, [x[1], 2.5], np.array([7, 8])])
    assert joined.device == x.device
    assert_same(joined, np.array([[0, 1], [1, 2.5], [7, 8]]))
    assert_same(fh.asarray([x, [3, 4]], dtype=fh.int8), np.array([[0, 1], [3, 4]], np.int8))
    with pytest.raises(ValueError, match="equal shapes"):
        fh.asarray([x, [1]])


def test_filled_tensors(device):
    for rng, dtype in random_cases(30):
        shape, fill = random_shape(rng), pick(rng, [True, 0, 3, 2.5])
        dtype = pick(rng, [dtype, dtype, None])
        x = random_array(rng, shape, fh.float32)
        check(fh.zeros, np.zeros, shape, dtype=dtype)
        check(fh.empty, np.zeros, shape, dtype=dtype)
        check(fh.ones, np.ones, shape, dtype=dtype)
        check(fh.full, np.full, shape, fill, dtype=dtype)
        check(fh.zeros_like, np.zeros_like, x, dtype=dtype)
        check(fh.empty_like, np.zeros_like, x, dtype=dtype)
        check(fh.ones_like, np.ones_like, x, dtype=dtype)
        check(fh.full_like, np.full_like, x, fill, dtype=dtype)
    for fill in np.float16(2), [1, 2], np.array([1j, 2]), 2**64 - 1:
        check(fh.full, np.full, (3, 2), fill)
    assert np.signbit(fh.full(1, -0.0).numpy()).all()


def test_ranges(device):
    for rng, dtype in random_cases(60):
        bounds = [pick(rng, [0, 1, 7, 2.5]), pick(rng, [0, 9, 0.3]), pick(rng, [1, 2, -1, 0.1])]
        bounds = bounds[: rng.integers(1, 4)]
        check(fh.arange, np.arange, *bounds)
        if dtype.kind in "ifc":
            check(fh.arange, np.arange, *bounds, dtype=dtype)
        options = {"dtype": pick(rng, [None, dtype]), "endpoint": rng.random() < 0.5}
        check(fh.linspace, np.linspace, bounds[0], 9, int(rng.integers(6)), **options)
    check(fh.linspace, np.linspace, 1j, np.asarray(2.0), 4)
    check(fh.linspace, np.linspace, 0, np.float32(2), 5)
    check(fh.arange, np.arange, np.int64(3))


def test_matrices(device):
    for rng, dtype in random_cases(30):
        k = int(rng.integers(-6, 6))
        check(fh.eye, np.eye, int(rng.integers(4)), pick(rng, [None, 0, 3]), k=k, dtype=dtype)
        x = random_array(rng, random_shape(rng, min_ndim=2), dtype)
        check(fh.tril, np.tril, x, k=k)
        check(fh.triu, np.triu, x, k=k)
        vectors = [random_array(rng, size, dtype) for size in random_shape(rng)]
        check(fh.meshgrid, np.meshgrid, *vectors, indexing=pick(rng, ["xy", "ij"]))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: fh.zeros(-1), ValueError),
        (lambda: fh.zeros(2.0), TypeError),
        (lambda: fh.zeros((None,)), TypeError),
        (lambda: fh.zeros((2**40, 2**40)), ValueError),
        (lambda: fh.zeros(1, dtype=str), TypeError),
        (lambda: fh.full(1, 300, dtype=fh.int8), OverflowError),
        (lambda: fh.full(1, np.nan, dtype=fh.int8), ValueError),
        (lambda: fh.full(1, "1", dtype=fh.int8), TypeError),
        (lambda: fh.full(3, [1, 2]), ValueError),
        (lambda: fh.arange(0, 1, 0), ValueError),
        (lambda: fh.arange(np.inf), ValueError),
        (lambda: fh.arange("3"), TypeError),
        (lambda: fh.linspace(0, 1, -1), ValueError),
        (lambda: fh.linspace(0, 1, 2.5), TypeError),
        (lambda: fh.tril(fh.ones(())), ValueError),
        (lambda: fh.meshgrid([1], indexing="yx"), ValueError),
    ],
)
def test_bad_arguments_raise_at_the_call(device, call, error):
    with pytest.raises(error):
        call()


@pytest.mark.parametrize(
    "create",
    [
        lambda **where: fh.asarray([1], **where),
        lambda **where: fh.from_dlpack(np.ones(1), **where),
        lambda **where: fh.zeros(1, **where),
        lambda **where: fh.full(2, [1, 2], **where),
        lambda **where: fh.ones_like([1], **where),
        lambda **where: fh.arange(1, **where),
        lambda **where: fh.linspace(0, 1, 2, **where),
        lambda **where: fh.eye(1, **where),
    ],
)
def test_the_argument_beats_the_scope_which_beats_the_default(device, create):
    assert create().device == device
    with fh.device(W1):
        assert "task:1" in str(create().device)
        assert create(device=device).device == device


def test_like_functions_follow_their_tensor(device):
    x = fh.ones(2, device=W1)
    with fh.device(W0):
        assert fh.zeros_like(x).device == fh.full_like(x, 2).device == x.device
    assert fh.ones_like(x, device=device).device == device
