"""`errstate` reports the op that NumPy would, with its line, wherever that runs."""

import itertools
import sys
import threading
import warnings

import numpy
import pytest

import farhand as fh
import farhand.numpy as np
from farhand._runtime.scope import listeners
from tests.support import W0

SPECIAL = [0.0, 1.0, -1.0, 0.5, 1e308, -1e308, numpy.inf, -numpy.inf, numpy.nan]
UFUNCS = """
    add subtract multiply divide power sqrt exp expm1 log log10 log1p arcsin arccosh arctanh sin tan
    sinh square reciprocal hypot maximum fmax heaviside sign cbrt exp2 float_power fmod arctan2
"""


@pytest.fixture(params=["local", "worker", "mesh"])
def place(request, session):
    if request.param == "mesh":
        block = fh.Mesh(session.devices()[:2], min_shard_bytes=0)
    else:
        block = fh.device(W0 if request.param == "worker" else None)
    with block:
        yield


def next_line():
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}"


def heard(module, work):
    found = []
    with module.errstate(all="call", under="ignore", call=lambda words, _: found.append(words)):
        work()
    return found


@pytest.mark.parametrize("name", UFUNCS.split())
def test_a_ufunc_reports_what_numpys_does(name):
    ours, theirs = getattr(np, name), getattr(numpy, name)
    for values in itertools.product(SPECIAL, repeat=theirs.nin):
        if "power" in name and numpy.isinf(values).any():  # libraries differ on these
            continue
        arrays = [numpy.array([x]) for x in values]
        found = heard(np, lambda arrays=arrays: ours(*map(fh.asarray, arrays)))
        assert found == heard(numpy, lambda arrays=arrays: theirs(*arrays)), values


def test_the_first_op_of_a_chain_that_would_fuse_raises_at_its_line(place):
    x = np.linspace(-1, 1, 600_000)
    with pytest.raises(FloatingPointError) as raised, np.errstate(invalid="raise"):
        y = x * 2 + 1
        line = next_line()
        z = np.sqrt(y) * 3
        (z + np.log(y)).sum()
    assert str(raised.value) == f"invalid value encountered in sqrt, called at {line}"


def test_a_warning_is_at_the_line_and_the_program_goes_on(place):
    x = np.array([1.0, 1e200, numpy.nan, 3.0])
    with pytest.warns(RuntimeWarning) as caught, np.errstate(over="warn"):
        line = next_line()
        y = x * x + 1
    assert [(str(w.message), f"{w.filename}:{w.lineno}") for w in caught] == [
        ("overflow encountered in multiply", line)
    ]
    numpy.testing.assert_equal(y.numpy(), [2, numpy.inf, numpy.nan, 10])


def update_slice(x):
    x[1:3] *= 1e308


def update_variable(x):
    v = fh.Variable(x)
    v *= 1e308


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (lambda x: (x * 5e307).sum(), "overflow"),
        (lambda x: (x * 1e200) @ (x * 1e200), "overflow"),
        (lambda x: (x * 1e100).astype(np.float32), "overflow"),
        (lambda x: x.astype(int) // 0, "divide by zero"),
        (lambda x: np.full(4, np.nan).astype(int), "invalid value"),
        (lambda x: np.corrcoef(x * 0, x), "invalid value"),
        (update_slice, "overflow"),
        (update_variable, "overflow"),
    ],
)
def test_reductions_casts_and_updates_are_checked(place, work, words):
    x = np.arange(4.0)
    with pytest.raises(FloatingPointError, match=words), np.errstate(all="raise"):
        work(x)
    assert x.tolist() == [0, 1, 2, 3]


def test_an_update_that_passes_is_made_and_one_that_raises_is_not(place):
    x = np.ones(4)
    with np.errstate(all="raise"):
        x += 1
        x[1] = 5
        with pytest.raises(FloatingPointError):
            x /= 0
    assert x.tolist() == [2, 5, 2, 2]


def test_what_makes_no_new_nan_is_not_reported(place):
    x = np.array([0.0, 1.0, numpy.nan, numpy.inf])
    with np.errstate(all="raise"):
        assert np.divide(1, x, out=np.zeros(4), where=x != 0)[0] == 0
        assert np.nanmean(x[:3]) == 0.5
        assert np.sinc(x[:2])[0] == 1
        assert np.isnan((x + 1).sum())
        assert np.isnan(np.pad(x[:2], 1, constant_values=np.nan)[0])
        assert np.where(x[:2] > 0, np.inf, np.nan)[1] == np.inf
        assert fh.grad(lambda y: fh.linalg.vector_norm(y) + abs(y).sum())(np.zeros(2))[0] == 0
        with np.errstate(divide="ignore"):
            assert np.log(x)[0] == -np.inf


def test_a_backward_pass_names_the_line_of_the_forward_op(place):
    x = np.array([0.0, 4.0])
    with pytest.raises(FloatingPointError) as raised, np.errstate(all="raise"):
        with fh.GradientTape() as tape:
            tape.watch(x)
            line = next_line()
            y = np.sqrt(x)
            total = y.sum()
        tape.gradient(total, x)
    assert str(raised.value).endswith(f"in the derivative of sqrt, called at {line}")


def test_forward_mode_is_checked():
    with pytest.raises(FloatingPointError, match="derivative of sqrt"), np.errstate(all="raise"):
        fh.jvp(fh.sqrt, (fh.zeros(2),), (fh.ones(2),))


def test_a_traced_function_names_the_line_in_its_body(place):
    def body(x):
        y = x - 2
        return np.log(y) + 1

    line = f"{__file__}:{body.__code__.co_firstlineno + 2}"
    traced, x = fh.function(body), np.ones(3)
    assert np.isnan(traced(x)).all()
    for call in traced, traced.trace(x):
        with pytest.raises(FloatingPointError) as raised, np.errstate(invalid="raise"):
            call(x)
        assert str(raised.value).endswith(f"in log, called at {line}")
    assert np.isnan(traced(x)).all()


def test_a_traced_function_may_turn_it_on_or_off(place):
    @fh.function
    def strict(x):
        with np.errstate(invalid="raise"):
            return np.sqrt(x)

    @fh.function
    @np.errstate(all="ignore")
    def lenient(x):
        return np.sqrt(x)

    assert strict(np.array([4.0])).tolist() == [2]
    with pytest.raises(FloatingPointError):
        fh.function(lambda x: strict(x - 5))(np.array([4.0]))
    with np.errstate(all="raise"):
        assert np.isnan(lenient(np.array([-1.0])))
    with pytest.raises(fh.errors.UnsupportedError, match="around the call"):
        strict.trace(np.ones(2))
    assert not listeners


def test_a_loop_is_checked_at_each_turn(place):
    with pytest.raises(FloatingPointError, match="overflow"), np.errstate(over="raise"):
        fh.while_loop(lambda i, x: i < 20, lambda i, x: (i + 1, x * x), (0, np.full(2, 10.0)))


def test_it_is_off_unless_asked_for_and_then_adds_no_op(session):
    x = fh.zeros(3, device=W0)
    before = session.stats(W0).ops_executed
    with warnings.catch_warnings(action="error"), np.errstate(divide="ignore", invalid="ignore"):
        assert not listeners
        y = x / x
    assert session.stats(W0).ops_executed == before + 1
    assert numpy.isnan(y.numpy()).all()


def test_seterr_holds_in_its_thread_until_it_is_undone():
    x, elsewhere = fh.zeros(2), []
    old = np.seterr(all="raise")
    try:
        assert old == {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
        with pytest.raises(FloatingPointError):
            1 / x
        with pytest.raises(FloatingPointError):
            1 / x.numpy()
        thread = threading.Thread(target=lambda: elsewhere.append((1 / x).tolist()))
        thread.start()
        thread.join()
    finally:
        np.seterr(**old)
    assert elsewhere == [[numpy.inf] * 2]
    assert numpy.geterr() == old
    assert not listeners


def test_a_mode_that_there_is_not_changes_nothing():
    with pytest.raises(ValueError, match="loudly"), np.errstate(over="raise", divide="loudly"):
        pass
    with pytest.raises(ValueError, match="loudly"):
        np.seterr(over="raise", divide="loudly")
    assert not listeners


def test_under_vmap_any_example_counts(place):
    def softly(row):
        return np.log(row) * np.std(row) + fh.grad(lambda z: np.sum(np.sqrt(z)))(row + 1)

    with np.errstate(all="raise"):
        assert fh.vmap(softly)(np.ones((3, 2))).shape == (3, 2)
        assert fh.vmap(fh.vmap(np.exp))(np.zeros((3, 2))).sum() == 6
        with pytest.raises(FloatingPointError, match="divide by zero encountered in log"):
            fh.vmap(softly)(np.array([[1.0, 1], [1, 0]]))
