import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import farhand as fh
from farhand import random
from farhand._remote.device import RemoteDevice
from tests.support import W0, W1

DRAWS = [
    lambda **options: random.uniform((2, 50), low=-1, high=3, **options),
    lambda **options: random.normal(100, dtype=fh.float32, **options),
    lambda **options: random.integers(-5, 1 << 40, (100,), **options),
    lambda **options: random.bernoulli(0.3, 100, **options),
    lambda **options: random.permutation(100, **options),
    lambda **options: random.choice(100, 50, replace=False, **options),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_a_seed_gives_the_same_numbers_on_every_task(session, monkeypatch, draw):
    monkeypatch.setattr(RemoteDevice, "_upload", lambda *_: pytest.fail("made in this process"))
    here = draw(seed=7)
    for task in (W0, W1):
        there = draw(seed=7, device=task)
        assert there.device == fh.zeros(1, device=task).device
        assert_array_equal(there, here, strict=True)
    assert fh.any(draw(seed=8) != here)


def test_streams():
    def three(**options):
        return [random.normal(4, **options).tolist() for _ in range(3)]

    random.seed(2**100)
    first = three()
    assert first[0] != first[1] != first[2]
    assert three(seed=random.Generator(2**100)) == first
    assert three(seed=2**100) == [first[0]] * 3
    random.seed()
    assert three() != first


def test_seeded_numbers_stay_what_they_were():
    assert random.integers(1000, shape=4, seed=0).tolist() == [690, 998, 629, 510]
    assert_allclose(random.normal(2, seed=0), [0.8717492958645635, 0.05578999337221609])


def test_distributions():
    stream = random.Generator(0)
    count = 20_000
    uniform = random.uniform(count, low=2, high=5, seed=stream).numpy()
    normal = random.normal(count, loc=2, scale=3, seed=stream).numpy()
    assert stats.kstest(uniform, stats.uniform(2, 3).cdf).pvalue > 0.001
    assert stats.kstest(normal, stats.norm(2, 3).cdf).pvalue > 0.001
    assert abs(np.corrcoef(uniform, normal)[0, 1]) < 0.03
    dice = np.bincount(random.integers(1, 7, count, dtype=fh.uint8, seed=stream).numpy())
    assert len(dice) == 7 and dice[0] == 0 and stats.chisquare(dice[1:]).pvalue > 0.001
    coins = random.bernoulli(fh.asarray([0, 0.25, 1]), (count, 3), seed=stream)
    assert_allclose(coins.numpy().mean(axis=0), [0, 0.25, 1], atol=0.015)


@pytest.mark.parametrize("dtype", [fh.bfloat16, fh.float16, fh.float32, fh.float64])
def test_dtypes(dtype):
    unit = random.uniform(20_000, dtype=dtype, seed=0)
    assert 0 <= fh.min(unit) < 0.01 and 0.99 < fh.max(unit) < 1
    for scalar in (random.uniform(dtype=dtype), random.normal(loc=fh.asarray(1.0), dtype=dtype)):
        assert (scalar.shape, scalar.dtype) == ((), dtype)


def test_permutation_of_rows_stays_with_them(session):
    rows = fh.reshape(fh.arange(40, device=W1), (20, 2))
    shuffled = random.permutation(rows, seed=0)
    assert shuffled.device == rows.device and fh.any(shuffled != rows)
    assert sorted(shuffled.tolist()) == rows.tolist()


def test_a_trace_draws_what_eager_code_does():
    def draws(x):
        rng = random.default_rng(0)
        sample = random.choice(5, 3, replace=False, p=x[:5, 0])
        return random.permutation(x), rng.permutation(x), sample

    x = fh.arange(40.0).reshape(20, 2)
    results = []
    for function in draws, fh.function(draws):
        random.seed(0)
        results.append([part.tolist() for part in function(x)])
    assert results[0] == results[1]
    of_any_length = fh.function(random.permutation, [fh.TensorSpec((None, 2), fh.float64)])
    assert sorted(of_any_length(x).tolist()) == x.tolist()


def test_choice(device):
    rng, p = random.default_rng(0), np.array([0, 0.1, 0.3, 0.6, 0])
    for weights in p, fh.asarray(p * 7):
        counts = np.bincount(rng.choice(5, 20_000, p=weights).numpy(), minlength=5)
        assert_allclose(counts / 20_000, p, atol=0.015)
        assert sorted(rng.choice(5, 3, replace=False, p=weights).tolist()) == [1, 2, 3]
    firsts = fh.stack([rng.choice(5, replace=False, p=p) for _ in range(300)])
    assert_allclose(np.bincount(firsts.numpy(), minlength=5) / 300, p, atol=0.1)
    rows = fh.arange(12).reshape(6, 2)
    assert sorted(rng.choice(rows, 6, replace=False).tolist()) == rows.tolist()
    assert set(rng.choice([4, 7], 50).tolist()) == {4, 7}


def test_a_generator_takes_numpys_arguments(device):
    ours, theirs = random.default_rng(0), np.random.default_rng(0)
    for name, *arguments in [
        ("random",),
        ("random", (2, 3), np.float32),
        ("uniform", [0, 10], [1, 11]),
        ("standard_normal", 3),
        ("normal", 5),
        ("normal", np.zeros(3), 2, (2, 3)),
        ("integers", 1, 7, 4, np.int8),
        ("choice", np.eye(3), (4, 2)),
        ("choice", 0, 0),
        ("permutation", [1, 2, 3]),
    ]:
        drawn, expected = (getattr(rng, name)(*arguments) for rng in (ours, theirs))
        assert (drawn.shape, drawn.dtype) == (np.shape(expected), np.asarray(expected).dtype)
    assert fh.floor(ours.uniform([0, 10], [1, 11])).tolist() == [0, 10]
    assert ours.normal(5, 0).item() == 5
    x = fh.arange(20)
    ours.shuffle(x[10:])
    assert (
        x.tolist()[:10] == list(range(10)) and sorted(x.tolist()) == list(range(20)) != x.tolist()
    )


def test_gradients_reach_the_parameters():
    fh.check_gradients(
        lambda a, b: random.normal((2, 3), loc=a, scale=b, seed=0), (np.ones(3), 2.0)
    )


def test_the_ops_take_their_place_in_a_stream_from_tensors_too(device):
    def draw(number):
        return fh.apply_op("random_normal", 5, number, shape=(3,), dtype=fh.float32)

    assert_array_equal(draw(fh.asarray(9)), draw(9))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: random.normal(-1), ValueError, "negative size"),
        (lambda: random.normal(0.0), TypeError, "size"),
        (lambda: random.normal(2, scale=-1), ValueError, "scale"),
        (lambda: random.normal(2, loc=fh.ones((3, 2))), ValueError, "don't fit"),
        (lambda: random.uniform(2, dtype=fh.int32), TypeError, "floating"),
        (lambda: random.uniform(2, seed=-1), ValueError, "seed"),
        (lambda: random.seed("text"), TypeError, "seed"),
        (lambda: random.integers(3, 3), ValueError, "none lie"),
        (lambda: random.integers(257, dtype=fh.uint8), ValueError, "uint8"),
        (lambda: random.integers(3, dtype=fh.float32), TypeError, "integer"),
        (lambda: random.choice(2, 3, replace=False), ValueError, "from 2 items"),
        (lambda: random.choice(2, p=[1]), ValueError, "shape"),
        (lambda: random.choice(2, p=fh.asarray([np.nan, 1])), ValueError, "finite"),
        (lambda: random.choice(2, 2, replace=False, p=[0, 1]), ValueError, "2 above 0"),
        (lambda: random.Generator().shuffle((1,)), TypeError, "tensor"),
        (lambda: random.randn(2), AttributeError, "default_rng"),
        (lambda: random.bernoulli(2), ValueError, "from 0 to 1"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_extreme_parameters_dont_overflow():
    rng = fh.random.default_rng(0)
    spread = rng.uniform(np.int8(-100), np.int8(100), 100).numpy()
    assert -100 <= spread.min() < -50 and 50 < spread.max() < 100
    assert set(rng.choice(3, 100, p=[1e308] * 3).tolist()) == {0, 1, 2}
    assert set(rng.choice(3, 2, False, [1e-320, 0, 1e-320]).tolist()) == {0, 2}


def test_a_negative_size_or_scale_is_refused():
    with pytest.raises(ValueError, match="negative size"):
        fh.random.choice(3, -1, replace=False)
    with pytest.raises(ValueError, match="can't be negative"):
        fh.random.normal(scale=np.float32(-1))


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (1, 2, fh.float16),
        (1, 2, fh.bfloat16),
        (0.1, 0.11, fh.float16),
        (-4e4, 4e4, fh.float16),
        (1000, 1001, fh.float32),
        (-3e38, 3e38, fh.float32),
        (1e15, 1e15 + 1, fh.float64),
        (-1e308, 1e308, fh.float64),
    ],
)
@pytest.mark.parametrize("make", [float, fh.asarray], ids=["numbers", "tensors"])
def test_uniform_fills_its_range_and_stays_below_high(low, high, dtype, make):
    bounds = {"low": make(low), "high": make(high)}
    x = random.uniform(100_000, **bounds, dtype=dtype, seed=0).numpy().astype(float)
    assert low <= x.min() < low * 0.98 + high * 0.02 + np.spacing(low)
    assert low * 0.25 + high * 0.75 < x.max() < high


def test_uniform_favours_no_half_precision_number():
    x = random.uniform(100_000, low=1, high=2, dtype=fh.bfloat16, seed=0).numpy().astype(float)
    _, counts = np.unique(x, return_counts=True)
    assert len(counts) == 128 and stats.chisquare(counts).pvalue > 1e-3


def test_uniform_with_odd_bounds():
    assert random.uniform(3, low=2, high=2).tolist() == [2, 2, 2]
    backwards = random.uniform(10_000, low=2, high=1, dtype=fh.bfloat16, seed=0)
    assert 1 < backwards.min() < backwards.max() <= 2
    for high in (1e5, np.inf, np.nan):
        with pytest.raises(ValueError, match="doesn't fit float16"):
            random.uniform(3, high=high, dtype=fh.float16)


def test_a_half_precision_normal_overflows_only_where_its_value_does():
    unit = random.normal(1000, dtype=fh.float16, seed=0).numpy().astype(np.float32)
    x = random.normal(1000, loc=-6e4, scale=4e4, dtype=fh.float16, seed=0)
    with np.errstate(over="ignore"):
        assert_array_equal(x, (unit * 4e4 - 6e4).astype(np.float16))


@pytest.mark.parametrize("items", [10**15, range(5, 10**15, 3)])
def test_a_few_distinct_numbers_take_no_memory_for_the_rest(items, device):
    chosen = random.choice(items, (2, 3), replace=False, seed=0).numpy().ravel().tolist()
    assert len(set(chosen)) == 6 and max(chosen) > 10**14
    assert all(x in (range(items) if isinstance(items, int) else items) for x in chosen)


def test_the_smallest_weight_comes_before_none():
    assert random.choice(3, 2, replace=False, p=[0, 1e-320, 1e300], seed=0).tolist() == [2, 1]


FORKING = """
import os
import farhand as fh

def draw_in_children():
    for _ in range(2):
        if os.fork() == 0:
            print(*(fh.random.uniform(seed=s).item() for s in (None, unseeded, seeded)), flush=True)
            os._exit(0)
        os.wait()

unseeded, seeded = fh.random.default_rng(), fh.random.default_rng(1)
draw_in_children()
for _ in range(2):
    fh.random.seed(0)
    draw_in_children()
"""


def test_forked_children_draw_numbers_of_their_own():
    printed = subprocess.check_output([sys.executable, "-c", FORKING], text=True, timeout=60)
    default, unseeded, seeded = zip(*map(str.split, printed.splitlines()), strict=True)
    assert len(set(default[:4])) == 4 and default[2:4] == default[4:]
    assert (len(set(unseeded)), len(set(seeded))) == (6, 1)


def test_one_number_is_a_scalar_only_where_no_shape_is_named():
    rng = random.default_rng(0)
    for drawn, is_array in [
        (rng.normal(5), False),
        (rng.random(()), True),
        (random.normal(), True),
    ]:
        alias = drawn
        alias += 1
        assert (alias is drawn) == is_array
