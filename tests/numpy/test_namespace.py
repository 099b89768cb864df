"""What `farhand.numpy` promises besides the values that `parity/` compares."""

import inspect
import pickle

import numpy
import pytest
import scipy.stats

import farhand as fh
import farhand.numpy as np
from farhand.numpy._routing import ROUTES
from farhand.numpy._ufunc import UFUNCS
from tests.numpy import table
from tests.oracle import assert_same
from tests.pages import ROOT
from tests.support import W0, W1

is_tabled = pytest.mark.skipif(
    not numpy.__version__.startswith("2.4."), reason="the table and the signatures are NumPy 2.4's"
)


@is_tabled
def test_the_table_is_current_and_nearly_all_is_on_the_device():
    assert table.PAGE.read_text().endswith(table.section()), "run python -m tests.numpy.table"
    assert not table.absent()
    assert len(table.explained(table.NUMERIC_IN_THE_CLIENT)) < 0.05 * len(table.numeric())
    for name in table.on_the_device():
        assert table.find(numpy, name) in ROUTES | UFUNCS, name


@is_tabled
def test_each_function_takes_numpys_parameters():
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        places = [x for x in found if x.kind <= x.POSITIONAL_OR_KEYWORD]
        named = {x.name for x in found if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}
        return places, named

    for name in table.numeric():
        theirs = table.find(numpy, name)
        if isinstance(theirs, numpy.ufunc) or name in (
            "fromstring",
            "random.ranf",
            "random.sample",
        ):
            continue
        (ours, our_names), (wanted, names) = parameters(table.find(np, name)), parameters(theirs)
        assert names - {"self"} <= our_names, name
        assert len(ours) >= len(wanted), name
        for our, their in zip(ours, wanted, strict=False):
            assert our.name == their.name or their.kind == their.POSITIONAL_ONLY, name


def test_what_is_not_numbers_is_left_to_numpy(device):
    assert np.sort(np.array(["b", "a"])).tolist() == ["a", "b"]
    assert np.zeros(1, "datetime64[D]").dtype.kind == "M"
    assert np.r_[np.array(["a"]), ["b"]].tolist() == ["a", "b"]
    assert np.add(np.arange(2), numpy.array([1, 2], object)).dtype == object
    assert np.mean(numpy.ma.masked_array([1.0, 5], [False, True])) == 1
    assert np.vectorize(lambda v: v if v > 0 else 9)(np.arange(2)).tolist() == [9, 1]
    assert np.poly1d([1, 2])(np.arange(2)).tolist() == [2, 3]
    assert np.finfo is numpy.finfo
    with pytest.raises(AttributeError, match="nothing"):
        np.nothing  # noqa: B018


def test_numbers_alone_cost_no_wait():
    assert type(np.sqrt(2)) is type(np.round(0.5)) is type(np.float64(1)) is numpy.float64
    assert type(np.prod((2, 3))) is numpy.int64


def test_types(device):
    x = np.float32([1, 2])
    assert x.dtype == np.float32 == x.dtype.type and np.dtype(np.intp) == numpy.intp
    assert isinstance(x[0], np.float32) and isinstance(numpy.float32(1), np.float32)
    assert np.issubdtype(np.uint8, np.integer) and np.isdtype(np.float32, "real floating")
    assert isinstance(x, np.ndarray) and isinstance(numpy.ones(1), np.ndarray)
    assert type(x) == np.ndarray  # noqa: E721
    np.testing.assert_equal(x, x.copy())
    assert np.ndarray((2, 1), np.int8).shape == (2, 1)
    for value in np.float32, np.add, np.sum, np.linalg.inv:
        assert pickle.loads(pickle.dumps(value)) is value


def test_files_pass_through_the_client(device, tmp_path):
    x = np.arange(4.0)
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "x.bin").write_bytes(x.tobytes())
    for found in np.load(tmp_path / "x.npy"), np.fromfile(tmp_path / "x.bin"):
        assert found.device == x.device and found.tolist() == [0, 1, 2, 3]


def test_only_arguments_with_tensors_are_rebuilt_for_numpy():
    np.apply_along_axis(lambda row, seen: seen.append(len(row)), 0, np.ones(2), seen := [])
    assert seen == [2]


def test_results_stay_beside_their_operands(session):
    x = fh.arange(1.0, 7, device=W1)
    for result in [
        *(numpy.zeros(3, like=x), numpy.delete(x, 0), numpy.insert(x, [1, 2], 0), np.vander(x)),
        *(numpy.nanmedian(x), np.polyfit(x, x, 1), np.select([x > 1], [2]), np.polyint(x)),
        *(np.pad(x, 1, "linear_ramp"), np.roots(x), np.ediff1d(x, 1.0), np.digitize(x, [1])),
    ]:
        assert result.device == x.device


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.convolve(x[0], x[1, :3]),
        lambda x: np.maximum.accumulate(x, 1) + np.logaddexp.accumulate(x, 0),
        lambda x: np.hypot.reduce(x, None) + np.fmax.reduceat(x[0], [0, 2]),
        lambda x: np.nanquantile(np.where(x > 1, np.nan, x), [0.3], 1, method="hazen"),
        lambda x: np.polyval(np.polyfit(x[0], x[1], 2), x[2]),
        lambda x: np.lib.stride_tricks.sliding_window_view(x, (2, 2)) ** 2,
        lambda x: np.pad(x, 2, "reflect", reflect_type="odd"),
        lambda x: np.divide(1, x, out=np.zeros_like(x), where=abs(x) > 0.3),
        lambda x: np.random.default_rng(0).gamma(2, x * x),
    ],
)
def test_derivatives_follow(function):
    fh.check_gradients(function, (numpy.random.default_rng(0).standard_normal((3, 5)),))


def test_a_check_of_values_holds_in_a_trace(device):
    unravel = fh.function(lambda i: np.unravel_index(i, (2, 3))[1])
    assert unravel(np.array([5])).tolist() == [2]
    with pytest.raises(ValueError, match="outside the shape"):
        unravel(np.array([6])).numpy()


@pytest.mark.parametrize("length", [131_073, 196_608, 200_001])
def test_a_long_signal_is_convolved_in_stretches(length):
    x, taps = numpy.arange(length) % 11, numpy.array([3, -1, 2, 5])
    assert_same(np.convolve(x, taps), numpy.convolve(x, taps))


def test_windows_take_no_memory_and_see_writes(session):
    x = fh.zeros(100_000, device=W0)
    windows = np.lib.stride_tricks.sliding_window_view(x[::-1], 50_000)
    x[-1] = 1
    assert windows.handle.spec.nbytes > 10**10 and windows[0, :2].tolist() == [1, 0]


def test_as_strided_keeps_within_the_tensor(device):
    x = np.arange(6)
    assert np.lib.stride_tricks.as_strided(x[2:], (2, 2), (8, -16)).tolist() == [[2, 0], [3, 1]]
    with pytest.raises(ValueError, match="outside"):
        np.lib.stride_tricks.as_strided(x, (7,), x.strides)


@pytest.mark.parametrize("length", range(1, 10))
def test_scans_of_any_length(length):
    x = numpy.random.default_rng(length).integers(99, size=(length, 2))
    assert_same(np.bitwise_xor.accumulate(x), numpy.bitwise_xor.accumulate(x))
    assert_same(np.lcm.reduce(x % 7 + 1), numpy.lcm.reduce(x % 7 + 1))


def test_a_stored_reduceat_keeps_its_meaning():
    stored = fh.graphs.load(ROOT / "tests" / "functions" / "version_2_reduceat.function")
    assert stored(numpy.array([1.0, 5, 2, 3]))[0].tolist() == [5, 3]


DRAWS = """
    beta(2,3) binomial(9,0.3) chisquare(3) choice(7) dirichlet([1,2,0.1]) exponential(2) f(3,9)
    gamma(2,3) geometric(0.2) gumbel(1,2) hypergeometric(9,5,6) integers([0,5],[3,9]) laplace(1,2)
    logistic(1,2) lognormal(1,0.5) logseries(0.7) multinomial(9,[0.2,0.5,0.3])
    negative_binomial(3,0.4) multivariate_hypergeometric([4,6,3],5)
    multivariate_normal([1,2],[[2,1],[1,3]]) normal(1,2) noncentral_chisquare(3,2)
    noncentral_f(3,9,2) pareto(3) poisson([1,40]) power(3) random() rayleigh(2) standard_cauchy()
    standard_exponential() standard_gamma(2) standard_normal() standard_t(4) triangular(0,1,4)
    uniform(1,3) vonmises(1,2) wald(1,2) weibull(2) zipf(3)
"""


@pytest.mark.parametrize("call", DRAWS.split())
def test_a_draw_is_distributed_as_numpys(call):
    name, _, parameters = call.partition("(")
    parameters = eval(f"[{parameters[:-1]}]")
    size = (4000, 2) if name in ("integers", "poisson") else 4000
    ours, theirs = (
        getattr(module.random.default_rng(1), name)(*parameters, size=size)
        for module in (np, numpy)
    )
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert numpy.min(scipy.stats.ks_2samp(ours.numpy(), theirs, method="asymp").pvalue) > 1e-4


def test_draws_repeat_on_every_device(session):
    def draws():
        rng = np.random.Generator(np.random.PCG64(3))
        rates = np.arange(4.0)
        return fh.fetch([rng.poisson(rates), rng.spawn(2)[1].beta(1, 2, 3), rng.permuted(rates)])

    with fh.device(W0):
        remote = draws()
    numpy.testing.assert_equal(remote, draws())


def test_blocks_of_a_large_draw_take_their_own_parameters():
    bounds = np.arange(2**20 + 9)
    assert np.array_equal(np.random.default_rng(0).integers(bounds, bounds + 1), bounds)


def test_the_legacy_calls_share_the_stream_of_the_process(device):
    np.random.seed(5)
    state, first = np.random.get_state(), np.random.randn(2, 3)
    np.random.set_state(state)
    assert first.tolist() == fh.random.normal((2, 3)).tolist()
    assert first.tolist() == np.random.RandomState(5).standard_normal((2, 3)).tolist()
    assert set(np.random.random_integers(2, size=99).tolist()) == {1, 2}
    assert set(np.random.randint(2, size=99, dtype=bool).tolist()) == {False, True}
    np.random.shuffle(items := list(range(20)))
    assert sorted(items) == list(range(20)) != items
    noise = fh.function(lambda: np.random.exponential(size=2))
    assert noise().tolist() != noise().tolist()


def test_a_generator_works_along_an_axis(device):
    rng, x = np.random.default_rng([1, 2]), np.arange(24).reshape(2, 12)
    assert rng.choice(x, (3, 4), axis=-1).shape == (2, 3, 4)
    for found in rng.permutation(x, 1), rng.permuted(x, axis=1):
        assert np.array_equal(np.sort(found), x) and not np.array_equal(found, x)
    assert len(rng.bytes(5)) == 5


def test_a_generator_draws_strings_and_can_be_rewound(device):
    rng = np.random.default_rng(0)
    state, first = rng.bit_generator.state, rng.permutation(list("abcdefgh"))
    rng.bit_generator.state = state
    assert first.tolist() == rng.permutation(list("abcdefgh")).tolist() != sorted(first)
    assert np.random.choice(["heads", "tails"], p=[0, 1]) == "tails"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rng: rng.gamma(-1), "shape < 0"),
        (lambda rng: rng.exponential(np.array([-1.0])), "can't be negative"),
        (lambda rng: rng.poisson(np.array([-1.0])), "lam < 0"),
        (lambda rng: rng.poisson([1, 2], 3), "broadcast"),
        (lambda rng: rng.integers([0, 3], 3), "none lie"),
        (lambda rng: rng.multinomial(3, [0.9, 0.9, 0]), "add up to 1"),
        (lambda rng: rng.multivariate_normal([0], [[-1]], check_valid="raise"), "semidefinite"),
    ],
)
def test_bad_parameters(device, call, message):
    with pytest.raises(ValueError, match=message):
        call(np.random.default_rng(0)).numpy()


def test_the_members_of_an_archive_are_tensors(device, tmp_path):
    np.savez(tmp_path / "a.npz", numbers=np.arange(3), names=["a"])
    with np.load(tmp_path / "a.npz") as archive:
        found = dict(archive)
    assert found["numbers"].device is device and found["numbers"].tolist() == [0, 1, 2]
    assert found["names"].tolist() == ["a"]
