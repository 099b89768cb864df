import copy
import operator
import os
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest

import farhand as fh
from tests.oracle import assert_same, check, pick, random_array, random_cases
from tests.support import W0, W1

pytestmark = pytest.mark.usefixtures("device")

ARITHMETIC = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
]


def operands(count):
    for rng, dtype in random_cases(count):
        x = abs(random_array(rng, (2, 2), dtype)).astype(dtype)
        others = [True, 2, 0.5, np.float32(2), np.array([1, 2], np.int8), x[::-1], [1, 3]]
        yield x, pick(rng, others)


@pytest.mark.parametrize("name", [*ARITHMETIC, "eq", "ne", "lt", "le", "gt", "ge"])
def test_binary_operators(name):
    function = getattr(operator, f"__{name}__")
    for x, other in operands(30):
        if x.dtype.kind != "c" and not (name == "pow" and x.dtype == bool):
            check(function, function, x, other, rtol=1e-3)
            check(function, function, other, x, rtol=1e-3)


@pytest.mark.parametrize("name", ARITHMETIC)
def test_in_place_operators(name):
    def updated(x, other):
        x = x.copy()
        assert getattr(operator, f"__i{name}__")(x, other) is x
        return x

    for x, other in operands(30):
        if x.dtype.kind != "b":
            check(updated, updated, x, other, rtol=1e-3)


def test_other_operators():
    x = np.array([[1, -2], [3, 4]])
    for function in operator.neg, operator.pos, operator.abs, operator.invert:
        check(function, function, x)
    for function in operator.matmul, divmod, lambda a, b: operator.imatmul(a + 0, b):
        check(function, function, x, x.T)
    check(operator.matmul, operator.matmul, [1, 2], x)
    check(divmod, divmod, 7, x)


def test_an_in_place_operator_that_fails_loses_nothing():
    x = fh.ones(2, dtype=fh.uint8)
    for other, error in (
        (0.5, TypeError),
        (np.ones((2, 2), np.uint8), ValueError),
        (-1, OverflowError),
    ):
        with pytest.raises(error):
            x += other
    signed = fh.ones(2, dtype=fh.int8)
    with pytest.raises(ValueError, match="power"):
        signed **= -1
    assert_same(signed, np.ones(2, np.int8))
    assert_same(x, np.ones(2, np.uint8))


def test_a_0d_tensor_may_change_type_as_a_numpy_scalar_does():
    total = fh.arange(4).sum()
    total /= 4
    assert_same(total, np.float64(1.5))


def test_unknown_types_get_their_turn():
    class Other:
        def __radd__(self, left):
            return "reflected"

    x = fh.ones(2)
    assert x + Other() == "reflected"
    assert (x == object()) is False
    assert (x != object()) is True
    for function in operator.mul, operator.isub, operator.lt, divmod:
        with pytest.raises(TypeError, match="support"):
            function(x, None)


@pytest.mark.parametrize(
    "call",
    [
        "x.sum()",
        "x.sum(0)",
        "x.sum(axis=(0,1),keepdims=True)",
        "x.sum(dtype='float32')",
        "x.prod(1)",
        "x.mean(0)",
        "x.mean(dtype='float32')",
        "x.var(ddof=1)",
        "x.std(1)",
        "x.max()",
        "x.min(-1)",
        "x.all()",
        "x.any(0)",
        "x.cumsum()",
        "x.cumsum(1)",
        "x.cumprod(0)",
        "x.argmax()",
        "x.argmin(1)",
        "x.argsort()",
        "x.argsort(None)",
        "x.nonzero()",
        "x.reshape(3,2)",
        "x.reshape((6,))",
        "x.reshape(-1)",
        "x.ravel()",
        "x.flatten()",
        "x.transpose()",
        "x.transpose(1,0)",
        "x.transpose((0,1))",
        "x.swapaxes(0,-1)",
        "x[:1].squeeze()",
        "x.repeat(2,0)",
        "x.take([1])",
        "x.diagonal(1)",
        "x.trace()",
        "x.dot(x.T)",
        "x.dot(2)",
        "x.dot(x.T[None])",
        "x.conj()",
        "x.clip(0,2)",
        "x.clip(max=1)",
        "x.round()",
        "x.round(1)",
        "(x*9).astype(int).round(-1)",
        "x.astype('int8')",
        "x.copy()",
        "x.real",
        "x.imag",
        "x[1].searchsorted(3)",
    ],
)
def test_methods_match_numpy(call):
    def function(x):
        return eval(call)

    x = np.array([[3.14, -1.5, 0.0], [0.25, 2.0, 5.0]])
    assert check(function, function, x, rtol=1e-6) is not None


def test_methods_that_write():
    x = fh.asarray([[3, 1], [2, 0]])
    x[0].sort()
    x[1].fill(7)
    assert x.tolist() == [[1, 3], [7, 7]]


def test_a_tensor_as_a_sequence():
    x = fh.arange(6, dtype=fh.int16).reshape(3, 2)
    assert (len(x), x.ndim, x.size, x.itemsize, x.nbytes) == (3, 2, 6, 2, 12)
    assert [row.tolist() for row in reversed(x)] == [[4, 5], [2, 3], [0, 1]]
    assert 5 in x and 6 not in x and "a" not in x
    for function in len, iter:
        with pytest.raises(TypeError, match="0-d"):
            function(x[0, 0])
    with pytest.raises(TypeError, match="unhashable"):
        hash(x)


def test_python_scalars():
    x = fh.asarray(2.75, dtype=fh.bfloat16)
    assert (int(x), float(x), complex(x), bool(x), round(x), x.item()) == (
        2,
        2.75,
        2.75,
        1,
        3,
        2.75,
    )
    assert type(x.item()) is float and type(x.reshape(1).tolist()[0]) is float
    assert f"{x:.1f} {x}" == "2.8 2.75"
    assert "abc"[fh.asarray(1)] == "b"
    assert fh.arange(4).reshape(2, 2).item(3) == fh.arange(4).reshape(2, 2).item(1, 1) == 3
    for function, value, error in [
        (bool, [1, 2], ValueError),
        (fh.Tensor.item, [], ValueError),
        (float, [1, 2], TypeError),
        (float, 1j, TypeError),
        (operator.index, 1.0, TypeError),
        (int, np.nan, ValueError),
    ]:
        with pytest.raises(error):
            function(fh.asarray(value))


def test_copies_stay_on_their_device_and_pickles_hold_values(device):
    x = fh.arange(4, device=W1)[::2]
    for duplicate in copy.copy(x), copy.deepcopy({"x": x})["x"]:
        assert duplicate.device == x.device
        duplicate[0] = 9
    restored = pickle.loads(pickle.dumps(x))
    assert restored.device == device
    assert_same(restored, np.array([0, 2]))


def test_what_the_first_release_pickled_loads_and_new_pickles_name_only_public_names():
    stored = pickle.loads(Path(__file__).with_name("version_1.pickle").read_bytes())
    assert {name: x.tolist() for name, x in stored.items()} == {
        "tensor": [[0, 1, 2], [3, 4, 5]],
        "view": [[1, 4], [2, 5]],
        "scalar": 15,
        "half": [1, 1],
        "variable": [1, 2],
        "sparse": [[0, 0], [1, 1]],
    }
    assert (type(stored["variable"]), stored["half"].dtype) == (fh.Variable, fh.bfloat16)
    assert b"farhand." not in pickle.dumps(stored)


def test_the_namespace():
    assert fh.ones(1).__array_namespace__(api_version="2023.12") is fh
    with pytest.raises(ValueError, match=r"2025\.12"):
        fh.ones(1).__array_namespace__(api_version="1999.01")


def test_repr(device):
    expected = f"Tensor([1., 2.], shape=(2,), dtype=bfloat16, device='{device}')"
    assert repr(fh.asarray([1, 2], dtype=fh.bfloat16)) == expected


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (2000,), (7, 6, 40), (1, 2000, 2)])
def test_str_is_numpys(shape):
    x = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    assert str(fh.asarray(x)) == str(x)


@pytest.mark.parametrize("shape", [(10**6, 10**6), (8,) * 12, (2,) * 40])
def test_repr_fetches_only_corners(shape):
    terabytes = fh.broadcast_to(fh.asarray(7), shape)
    text = repr(terabytes)
    assert "7, ..., 7" in text and f"shape={shape}" in text


def test_repr_shows_an_error_and_does_not_raise_it():
    failed = fh.zeros(2000, device=W0)[fh.full(2000, 2000, device=W0)]
    for text in repr(failed), str(failed), repr(failed[:2]), str(failed[0]):
        assert "out of bounds" in text and "dtype=float64" in text


@pytest.mark.final_losses
@pytest.mark.parametrize("device", ["local"], indirect=True)
def test_repr_of_a_tensor_that_is_gone():
    with fh.LocalCluster(2) as cluster, fh.connect(cluster):
        lost, closed = fh.zeros(2000, device=W0), fh.zeros(2, device=W1)
        view = lost[:5]
        lost[0] = 1
        lost.handle.wait()
        os.kill(cluster.pid(W0), signal.SIGKILL)
        assert "WorkerLostError" in repr(lost) and "WorkerLostError" in repr(view)
    assert "closed" in repr(closed) and "shape=(2,)" in repr(closed)


@pytest.mark.parametrize("other", [None, "a", b"a"])
def test_no_element_equals_none_or_a_text(device, other):
    expected = np.arange(6.0).reshape(2, 3)
    x = fh.asarray(expected)
    for found, wanted in [(x == other, expected == other), (other != x, other != expected)]:
        np.testing.assert_array_equal(found.numpy(), wanted, strict=True)
    assert not x[0, 0] == other  # noqa: SIM201
