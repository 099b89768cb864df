"""Sorts, sets, masks and lookups along split axes: NumPy's values, and little movement."""

import warnings
import zlib

import numpy as np
import pytest

import farhand as fh
from tests.marks import in_rounds
from tests.sharding.support import any_mesh, anyhow, check, traffic


def values(rng, *shape):
    """Few distinct ones, so that there are ties, and at times NaNs."""
    x = rng.integers(-4, 5, shape).astype(float)
    return np.where(rng.random(shape) < rng.choice([0, 0, 0.15]), np.nan, x)


def any_array(rng):
    shape = [rng.choice([1, 2, 3, 5, 7]) for _ in range(rng.integers(3))]
    shape.insert(axis := int(rng.integers(len(shape) + 1)), rng.choice([6, 13, 31]))
    return values(rng, *shape), axis


def moments(rng, x, axis):
    where = {"axis": rng.choice([None, axis]), "keepdims": bool(rng.integers(2))}
    names = "var", "std", "argmax", "argmin", "median"
    return lambda xp, x: [getattr(xp, name)(x, **where) for name in names], x + 1e9


def scans(rng, x, axis):
    attrs = {"axis": axis, "include_initial": bool(rng.integers(2))}
    return lambda xp, x: [xp.cumulative_sum(x, **attrs), xp.cumulative_prod(x, **attrs)], x


def sorts(rng, x, axis):
    def call(xp, x):
        if xp is np:
            down = -np.nan_to_num(x, nan=9)
            order = np.argsort(down, axis, stable=True)
            falling = [np.take_along_axis(x, order, axis), order]
        else:
            falling = [f(x, axis, descending=True) for f in (fh.sort, fh.argsort)]
        return [xp.sort(x, axis), xp.argsort(x, axis, stable=True), *falling]

    return call, x


def quantiles(rng, x, axis):
    return lambda xp, x: [xp.quantile(x, [0, 0.3, 0.9], axis)], x


def sets(rng, x, axis):
    def call(xp, x, y):
        return [*xp.unique(x, True, True, True), xp.unique(x), xp.isin(x, y)]

    return call, x, values(rng, rng.choice([2, 40]))


def searches(rng, x, axis):
    side, line = str(rng.choice(["left", "right"])), values(rng, 40)

    def call(xp, x, line, ordered, order):
        bins = xp.histogram(x, xp.arange(-3, 3.1, 0.125))[0]
        return [xp.searchsorted(ordered, x, side), xp.searchsorted(line, 1.0, side, order), bins]

    return call, x, line, np.sort(line), np.argsort(line)


def counts(rng, x, axis):
    def call(xp, x, n):
        return [xp.repeat(x, n, axis=axis), xp.bincount(n, minlength=30), *xp.nonzero(x > 0)]

    return call, x, rng.integers(4, size=x.shape[axis])


def any_key(rng, shape):
    """Returns a function that makes a key of its arrays, and those."""
    entries, arrays, axis = [], [], 0
    common = tuple(rng.choice([1, 3, 11], rng.integers(1, 3)))
    has_mask = rng.random() < 0.4
    first = rng.integers(len(shape))
    while axis < len(shape):
        size, kind = shape[axis], rng.integers(5)
        if axis == first and has_mask:
            covered = shape[axis : axis + rng.integers(1, 3)]
            arrays.append(rng.random(covered) < 0.5)
            axis += len(covered) - 1
        elif axis == first or (kind < 2 and not has_mask):
            arrays.append(rng.integers(-size, size, common[rng.integers(len(common)) :]))
        else:
            entries.append(
                [slice(None), slice(None), size // 2, slice(None, None, -2), slice(None)][kind]
            )
            entries += [None] * (rng.random() < 0.15)
            axis += 1
            continue
        entries.append("array")
        axis += 1

    def key(*arrays):
        given = iter(arrays)
        return tuple(next(given) if entry == "array" else entry for entry in entries)

    return key, arrays


def reads(rng, x, axis):
    key, arrays = any_key(rng, x.shape)
    places = rng.integers(x.shape[axis], size=x.shape).take([0, 1, 1], axis)

    def call(xp, x, places, *arrays):
        return [x[key(*arrays)], xp.take_along_axis(x, places, axis)]

    return call, x, places, *arrays


def writes(rng, x, axis):
    key, arrays = any_key(rng, x.shape)
    shape = x[key(*arrays)].shape
    value = values(rng, *[1 if rng.random() < 0.2 else n for n in shape[rng.choice([0, 0, 1]) :]])

    def call(xp, x, value, *arrays):
        added, filled = x.copy(), x.copy()
        x[key(*arrays)] = value
        filled[key(*arrays)] = 7
        np.add.at(added, key(*arrays), value)
        return [x, filled, added]

    return call, x, value, *arrays


CASES = [moments, scans, sorts, quantiles, sets, searches, counts, reads, writes]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
@in_rounds(3, 8)
def test_a_call_gives_what_numpy_does(session, case, rounds):
    for seed in range(rounds * (3 if case in (reads, writes) else 1)):
        print("seed", seed)
        rng = np.random.default_rng([seed, zlib.crc32(case.__name__.encode())])
        call, *arrays = case(rng, *any_array(rng))
        with any_mesh(session, rng) as mesh:
            found = call(fh, *[anyhow(mesh, x, rng) for x in arrays])
        for got, expected in zip(found, call(np, *arrays), strict=True):
            check(got, expected, rtol=1e-11)


N = 300_000


@pytest.fixture
def strict(session):
    """Four workers with the default sizes, which may gather nothing."""
    with warnings.catch_warnings(), fh.Mesh(session.devices()) as mesh:
        warnings.simplefilter("error", fh.errors.GatherWarning)
        yield mesh


@pytest.mark.parametrize(
    "x",
    [
        np.arange(N) * 1.0,
        np.arange(N) % 2 * 1.0,
        np.tile([0.0, -0.0, -0.0], N // 3),
        np.full(N, np.nan),
    ],
    ids=["sorted", "two values", "zeros", "nans"],
)
@pytest.mark.sampled
def test_a_sort_is_stable_and_its_shards_are_even(session, strict, x):
    given = fh.asarray(x)
    with traffic(session) as sent:
        results = fh.sort(given), fh.argsort(given)
        session.sync()
    assert sent.to_client < 20_000
    assert all(max(each.handle.layout.loads.values()) < 1.1 * N / 4 for each in results)
    assert results[0].numpy().tobytes() == np.sort(x, stable=True).tobytes()
    check(results[1], np.argsort(x, stable=True))


def test_only_the_rows_named_move(session, strict):
    table, rows = fh.ones((N // 10, 256)), np.arange(0, N // 10, 20)[::-1].copy()
    with traffic(session) as sent:
        table[rows] = table[rows] * 2
        session.sync()
    assert sent.bytes.sum() < 2.2 * len(rows) * 256 * 8
    assert float(table.sum()) == table.size + len(rows) * 256


def test_writes_that_all_name_one_shard_keep_their_order(strict):
    x, order = fh.zeros(N), fh.arange(N)
    x[order % 10] = order
    check(x[:11], [*np.arange(N - 10.0, N), 0])


@pytest.mark.parametrize("count", [3, N])
def test_an_index_out_of_range_writes_nothing(session, strict, count):
    x, places = fh.zeros(N), np.arange(count) * (N // count)
    places[count // 2 :] = N
    places = fh.asarray(places)
    failed = x[places]
    with pytest.raises(IndexError, match=f"{N} is out of bounds"):
        failed[0].item()
    x[places] = 1
    with pytest.raises(IndexError, match=f"{N} is out of bounds"):
        session.sync()
    assert float(x.sum()) == 0


def test_a_product_that_has_met_a_zero_stays_zero(mesh):
    check(fh.cumulative_prod(mesh.shard(np.arange(900.0), "all")), np.zeros(900))


def test_derivatives_need_no_gather(session, strict):
    rng = np.random.default_rng(0)
    x, places = rng.standard_normal(N // 2), rng.integers(N // 2, size=N // 2)

    def loss(x, places):
        y = x * 1
        y[places] = fh.sort(x) * fh.nn.softmax(x)
        terms = fh.cumulative_sum(y)[places], x[x > 0], fh.std(x), fh.median(x), fh.unique_values(x)
        return sum(fh.sum(term * term) for term in terms)

    found = fh.grad(loss)(fh.asarray(x), fh.asarray(places))
    with fh.device(session.devices()[0]):
        expected = fh.grad(loss)(fh.asarray(x), fh.asarray(places))
    check(found, expected.numpy(), rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.permutation(N),
        lambda rng: rng.permutation(fh.arange(4 * N)),
        lambda rng: rng.choice(10**10, (4, N), replace=False),
        lambda rng: rng.binomial(fh.arange(7) * 3, 0.5, (N, 7)),
    ],
    ids=["one block", "rows", "sample", "parameters"],
)
def test_a_draw_is_that_of_one_device(session, strict, draw):
    found = draw(fh.random.default_rng(1))
    with fh.device(session.devices()[0]):
        check(found, draw(fh.random.default_rng(1)).numpy())


def test_a_long_permutation_has_each_number_once_and_no_pattern():
    order = fh.random.permutation(size := 4 * N + 1, seed=0).numpy()
    assert np.array_equal(np.sort(order), np.arange(size))
    pairs = (np.arange(size) * 32 // size, order * 32 // size), (order[1:] % 32, order[:-1] % 32)
    for a, b in pairs:
        counts = np.bincount(a * 32 + b)
        assert 0.8 < counts.var() / counts.mean() < 1.1


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "bfloat16", "complex64"])
@pytest.mark.sampled
def test_each_dtype_is_ordered_as_on_one_device(session, mesh, dtype):
    def results(x):
        return fh.sort(x), fh.argsort(x), fh.argmax(x), *fh.unique_all(x), fh.cumulative_sum(x)

    x = fh.astype(fh.asarray(np.random.default_rng(0).integers(4, size=50)), getattr(fh, dtype))
    for found, expected in zip(results(x.to_device(mesh)), results(x), strict=True):
        check(found, expected.numpy())


@pytest.mark.parametrize("top", [1100, 4000])
def test_an_embedding_trains_without_gathering_its_rows(session, strict, top):
    rng = np.random.default_rng(0)
    start, tokens = rng.standard_normal((4000, 64)), rng.integers(top, size=(60, 50))

    def trained():
        table, optimizer = fh.Variable(start), fh.optim.Adam(0.1)
        for _ in range(2):
            with fh.GradientTape() as tape:
                loss = fh.sum(fh.nn.embedding(table, tokens) ** 2)
            optimizer.apply_gradients([(tape.gradient(loss, table), table)])
        return table + 0

    found = trained()
    with fh.device(session.devices()[0]):
        check(found, trained().numpy(), rtol=1e-9)


@pytest.mark.parametrize("size", [1.0, 1e-30, 1e37])
def test_normalisations_along_a_split_axis_stay_in_range(mesh, size):
    x = (np.random.default_rng(0).random((40, 2)) * size).astype("float32")
    for name, attrs in {"softmax": {}, "direction": {}, "standardize": {"epsilon": 0.0}}.items():
        found = fh.apply_op(name, mesh.shard(x, "all"), axis=(0,), **attrs)
        expected = fh.apply_op(name, fh.asarray(x), axis=(0,), **attrs)
        check(found, expected.numpy(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("layouts", [("all", "all"), (None, "all"), ("all", None)])
def test_so_do_their_gradients(mesh, layouts):
    arrays = np.random.default_rng(0).random((2, 40, 2), "float32")
    for name, attrs in {"softmax_pullback": {}, "standardize_pullback": {"epsilon": 0.1}}.items():
        found = fh.apply_op(name, *map(mesh.shard, arrays, layouts), axis=(0,), **attrs)
        expected = fh.apply_op(name, *map(fh.asarray, arrays), axis=(0,), **attrs)
        check(found, expected.numpy(), rtol=1e-4, atol=1e-5)
