"""The collectives give what NumPy does: for any group, size, layout and dtype, on either path."""

import numpy as np
import pytest

import farhand as fh
from farhand import collectives, errors
from tests.collectives.support import REDUCTIONS, expected, placed, worker
from tests.marks import slow
from tests.support import wait_until

LOCAL = "/job:localhost"

# None of these lengths divides by 2, 3, 5 or 8. The first rides in the notes; the second doesn't.
SHAPES = {"small": (7, 1, 11), "large": (131, 1, 517)}

CALLS = [
    *[("all_reduce", {"op": op}) for op in REDUCTIONS],
    ("reduce_scatter", {}),
    ("reduce_scatter", {"op": "mean", "axis": -1}),
    ("reduce_scatter", {"op": "max", "axis": 1}),  # all ranks but one get nothing
    ("all_gather", {}),
    ("all_gather", {"axis": 2}),
    ("broadcast", {}),
    ("all_to_all", {}),
    ("all_to_all", {"split_axis": 2}),
    ("all_to_all", {"concat_axis": -1}),
    ("all_to_all", {"split_axis": 1, "concat_axis": 1}),
]


@pytest.fixture(scope="module", params=["lane", slow("grpc")])
def _cluster(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FARHAND_BULK", request.param)
        count = 8 if request.param == "lane" else 3
        with fh.LocalCluster(count, memory_limit="1GiB") as cluster, fh.connect(cluster) as session:
            yield session, session.devices()


@pytest.fixture
def workers(_cluster):
    """Eight devices. Without the lane, they are three workers in turn."""
    session, devices = _cluster
    yield (devices * 3)[:8]
    session.sync()
    wait_until(lambda: not any(session.stats(device).live_bytes for device in devices))


def check(name, arrays, devices, **attrs):
    ranks = placed(arrays, devices)
    results = getattr(collectives, name)(ranks, **attrs)
    wanted = expected(name, arrays, **attrs)
    assert [y.device for y in results] == [x.device for x in ranks]
    assert [y.shape for y in results] == [y.shape for y in wanted]
    found = fh.fetch(results)
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12, atol=1e-12, err_msg=f"{name} {attrs}")
    if name == "all_reduce":
        assert len({result.tobytes() for result in found}) == 1
    for after, before in zip(fh.fetch(ranks), arrays, strict=True):
        np.testing.assert_array_equal(after, before)


@pytest.mark.parametrize("size", SHAPES)
@pytest.mark.parametrize("count", [1, 2, 3, 5, slow(8)])
@pytest.mark.sampled
def test_groups(workers, count, size):
    arrays = list(np.random.default_rng(count).normal(size=(count, *SHAPES[size])))
    for name, attrs in [*CALLS, ("broadcast", {"root": count - 1})]:
        check(name, arrays, workers[:count], **attrs)


@pytest.mark.parametrize("size", SHAPES)
@pytest.mark.parametrize("places", [(0, 1, 0, 1), (None, 1, 2), (0, None), (None, None), (1, 1)])
@pytest.mark.sampled
def test_ranks_that_share_a_worker_or_are_local(workers, places, size):
    devices = [LOCAL if place is None else workers[place] for place in places]
    arrays = list(np.random.default_rng(0).normal(size=(len(places), *SHAPES[size])))
    for name, attrs in [*CALLS, ("broadcast", {"root": 1})]:
        check(name, arrays, devices, **attrs)


def test_tensors_of_many_segments_and_stripes(workers):
    arrays = [np.arange(2_200_003, dtype=np.int64) * (rank + 1) for rank in range(3)]
    for name, attrs in [("all_reduce", {}), ("broadcast", {"root": 1}), ("all_gather", {})]:
        results = getattr(collectives, name)(placed(arrays, workers[:3]), **attrs)
        for result, wanted in zip(results, expected(name, arrays, **attrs), strict=True):
            assert np.array_equal(result.numpy(), wanted)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_scalars_and_empty_tensors(workers, shape):
    arrays = [np.full(shape, rank + 1.0) for rank in range(3)]
    for name in ("all_reduce", "broadcast") if shape == () else collectives.__all__:
        check(name, arrays, workers[:3])


@pytest.mark.parametrize("side", [4, 300])
def test_operands_that_are_views(workers, side):
    arrays = list(np.random.default_rng(0).normal(size=(3, side, side)))
    for name in collectives.__all__:
        results = getattr(collectives, name)([x.T[::-1] for x in placed(arrays, workers[:3])])
        wanted = expected(name, [array.T[::-1] for array in arrays])
        for ours, theirs in zip(fh.fetch(results), wanted, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-12)


@pytest.mark.parametrize("length", [5, 150_001])
@pytest.mark.parametrize(
    ("dtype", "op", "values", "result"),
    [
        ("int8", "sum", (100, 100, 1), np.int8(-55)),
        ("int8", "mean", (100, 100, 1), np.float64(67)),
        ("uint64", "max", (2**64 - 1, 2**64 - 2, 0), np.uint64(2**64 - 1)),
        ("bool", "max", (False, True, False), np.True_),
        ("bool", "min", (True, True, False), np.False_),
        ("float16", "mean", (60_000, 60_000, 60_000), np.float16(60_000)),
        ("float16", "sum", (2048, 1, 1), np.float16(2050)),
        ("bfloat16", "sum", (256, 1, 1), None),
        ("float32", "max", (1, np.nan, 2), np.float32(np.nan)),
        ("complex64", "product", (1j, 1j, 2), np.complex64(-2)),
    ],
)
@pytest.mark.sampled
def test_dtypes(workers, length, dtype, op, values, result):
    dtype = getattr(fh, dtype)
    wanted = np.full(length, 258, dtype) if result is None else np.full(length, result)
    ranks = placed([np.full(length, value, dtype) for value in values], workers[:3])
    for found in fh.fetch(collectives.all_reduce(ranks, op)):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("size", SHAPES)
def test_uneven_shares_can_be_put_together_again(workers, size):
    arrays = list(np.random.default_rng(0).integers(100, size=(3, *SHAPES[size])))
    ranks, length = placed(arrays, workers[:3]), SHAPES[size][0]
    for whole in collectives.all_gather(collectives.reduce_scatter(ranks), size=length):
        np.testing.assert_array_equal(whole.numpy(), sum(arrays))
    for axis in (0, 2):
        there = collectives.all_to_all(ranks, concat_axis=axis)
        back = collectives.all_to_all(there, split_axis=axis, size=length)
        np.testing.assert_array_equal(fh.fetch(back), arrays)


def test_one_tensor_is_a_group_of_one(workers):
    for device in (LOCAL, workers[0]):
        x = fh.asarray([[1.0, 2.0]], device=device)
        for name in collectives.__all__:
            y = getattr(collectives, name)(x, key="any")
            assert y.device == x.device
            np.testing.assert_array_equal(y.numpy(), [[1, 2]], strict=False)


def test_a_scope_does_not_move_the_ranks(workers):
    ranks = placed([1.0, 2.0], workers[:2])
    with fh.device(workers[2]):
        assert [y.device for y in collectives.all_reduce(ranks)] == workers[:2]


@pytest.mark.parametrize(("name", "attrs"), CALLS)
def test_derivatives_across_workers(workers, name, attrs):
    """They equal those of ranks on one device, which are checked against finite differences."""
    rng = np.random.default_rng(0)
    arrays, directions = (list(rng.normal(size=(3, 4, 1, 2))) for _ in range(2))

    def losses(*ranks):
        results = getattr(collectives, name)(list(ranks), **attrs)
        return [fh.sum(fh.sin(y * (rank + 1))) for rank, y in enumerate(results[:2])]

    def derivatives(devices):
        ranks = placed(arrays, devices)
        with fh.ForwardAccumulator(ranks, directions) as accumulator:
            with fh.GradientTape() as tape:
                tape.watch(ranks)
                values = losses(*ranks)
            gradients = tape.gradient(values, ranks, unconnected_gradients="zero")
        assert [g.device for g in gradients] == [x.device for x in ranks]
        return fh.fetch(
            [*gradients, *accumulator.jvp([*values, *gradients], unconnected_gradients="zero")]
        )

    for ours, local in zip(derivatives(workers[:3]), derivatives([LOCAL] * 3), strict=True):
        np.testing.assert_allclose(ours, local, atol=1e-12)


@pytest.mark.parametrize(("name", "attrs"), [*CALLS, ("broadcast", {"root": 2})])
def test_derivatives_on_a_parallel_device(workers, name, attrs):
    arrays = list(np.random.default_rng(0).normal(size=(3, 6, 3, 3)))
    function = getattr(collectives, name)
    ranks = placed(arrays, [LOCAL] * 3)
    with fh.GradientTape() as tape:
        tape.watch(ranks)
        values = [fh.sin(y) for y in function(ranks, **attrs)]
    wanted = fh.fetch(tape.gradient(values, ranks))
    with fh.ParallelDevice(workers[:3]) as parallel:
        x = parallel.pack(arrays)
        with fh.GradientTape() as tape:
            tape.watch(x)
            value = fh.sin(function(x, **attrs))
        gradient = tape.gradient(value, x)
    np.testing.assert_allclose(fh.fetch(parallel.unpack(gradient)), wanted, atol=1e-12)


def test_in_a_function(workers):
    @fh.function
    def centred(a, b):
        means = collectives.all_reduce([a * 2, b * 2], "mean")
        return a - means[0], b - means[1]

    for scale in (1.0, 3.0):
        a, b = placed([[scale], [2 * scale]], workers[:2])
        with fh.GradientTape() as tape:
            tape.watch([a, b])
            results = centred(a, b)
        np.testing.assert_allclose(fh.fetch(results), [[-2 * scale], [-scale]])
        assert [y.device for y in centred(a, b)] == workers[:2]
        np.testing.assert_allclose(fh.fetch(tape.gradient(results[0], [a, b])), [[0], [-1]])


def test_in_a_function_on_a_parallel_device(workers):
    @fh.function
    def spread(x):
        return collectives.all_gather(x - collectives.all_reduce(x, "min"))

    with fh.ParallelDevice(workers[:3]) as parallel:
        results = parallel.unpack(spread(parallel.pack([[1.0], [2.0], [4.0]])))
    np.testing.assert_array_equal(fh.fetch(results), [[0, 1, 3]] * 3)


def test_ranks_that_disagree_are_listed_at_the_call(workers):
    for odd, sent in [(np.ones(4), r"float64 of shape \(4,\)"), (np.ones(3, "f4"), "float32")]:
        ranks = placed([np.ones(3), odd, np.ones(3)], workers[:3])
        listing = rf"(?s)all_reduce: .*rank 0 .*\(3,\).*rank 1 \({workers[1]}\) sent {sent}.*rank 2"
        with pytest.raises(errors.InvalidArgumentError, match=listing):
            collectives.all_reduce(ranks)
    check("all_reduce", [np.ones(3)] * 3, workers[:3])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda xs: collectives.all_reduce(xs, "median"), ValueError, "one of sum, mean"),
        (lambda xs: collectives.all_reduce([x > 0 for x in xs]), TypeError, "bools have no sum"),
        (lambda xs: collectives.all_reduce([x * 1j for x in xs], "max"), TypeError, "no order"),
        (lambda xs: collectives.all_reduce([]), ValueError, "a tensor for each rank"),
        (lambda xs: collectives.all_reduce([1.0, 2.0]), ValueError, "a tensor for each rank"),
        (lambda xs: collectives.all_reduce(xs, group=[0]), ValueError, "the whole group"),
        (lambda xs: collectives.all_reduce(xs, key=1.5), TypeError, "a key is a string"),
        (lambda xs: collectives.broadcast(xs, 2), ValueError, "from 0 to 1, not 2"),
        (lambda xs: collectives.all_gather(xs, axis=1), IndexError, "axis 1"),
        (lambda xs: collectives.all_gather(xs, size=5), ValueError, "rank 1 needs a length of 2"),
        (
            lambda xs: collectives.all_reduce(xs[0], group=[0, 1]).numpy(),
            ValueError,
            "enable_collective_ops",
        ),
    ],
)
def test_bad_calls(workers, call, error, message):
    with pytest.raises(error, match=message):
        call(placed([np.ones(3)] * 2, [worker(0), worker(1)]))
