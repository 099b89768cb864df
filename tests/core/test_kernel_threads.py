"""Large kernels, which run in blocks on several threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import farhand as fh
from farhand_core.ops.base import blas, threads
from farhand_core.ops.base.plan import Plan
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.base.sweeps import Fold
from tests.oracle import assert_same, check

SIZE = 3 << 18
SHAPES = [(SIZE + 1,), (3, SIZE // 3), (SIZE // 3, 3), (96, 64, 128)]


@pytest.fixture(autouse=True)
def three_threads():
    threads.set_thread_count(3)
    yield
    threads.set_thread_count(1)


def normal(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_large_elementwise_ops_match_numpy(device, shape):
    def compute(xp, x):
        first, column = x[0], x[..., :1]
        flipped = xp.permute_dims(x, tuple(reversed(range(x.ndim))))
        return xp.tanh(x) * first + 2, column < x, flipped - 1, xp.clip(x[::-1], 0, 1), x // 0.5

    check(lambda x: compute(fh, x), lambda x: compute(np, x), normal(shape))


def test_small_operands_may_broadcast_to_a_large_result(device):
    check(fh.subtract, np.subtract, np.arange(1000)[:, None], np.arange(1001, dtype=np.int16))


def test_large_updates_in_place_match_numpy(device):
    x = normal((SIZE // 3, 3))
    tensor = fh.asarray(x)
    tensor *= fh.asarray([1, 2, 3], dtype=fh.float32)
    tensor -= tensor[::-1]
    x = x * np.float32([1, 2, 3])
    assert_same(tensor, x - x[::-1])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_large_reductions_match_numpy(shape):
    x = 1 + normal(shape).astype(np.float64) / 1000
    tensor = fh.asarray(x)
    for axis in {None, 0, -1, tuple(range(1, x.ndim))}:
        for name in ("sum", "prod", "mean", "max", "min", "var", "std"):
            assert_same(getattr(fh, name)(tensor, axis), getattr(np, name)(x, axis), rtol=1e-9)
        assert_same(fh.all(tensor > 0.996, axis), np.all(x > 0.996, axis))
        assert_same(fh.any(tensor > 1.004, axis), np.any(x > 1.004, axis))
    for order in (0, 1, 2, np.inf):
        norm = fh.linalg.vector_norm(tensor, ord=order)
        assert_same(norm, np.linalg.vector_norm(x, ord=order), rtol=1e-9)


@pytest.mark.parametrize("dtype", [fh.bool, fh.int8, fh.bfloat16, fh.complex64])
def test_large_reductions_keep_their_dtype_rules(device, dtype):
    ones = fh.ones((1024, 1024), dtype=dtype)
    for reduce, expected in [(fh.sum, 1 << 20), (fh.mean, 1), (fh.var, 0), (fh.max, 1)]:
        assert_same(reduce(ones), np.array(expected, reduce(ones[:1]).dtype))


def test_results_do_not_depend_on_the_thread_count():
    x = fh.asarray(normal((4096, 1024)))
    seen = set()
    for count in (1, 2, 5):
        threads.set_thread_count(count)
        results = fh.sum(x), fh.mean(x, axis=0), fh.var(x), fh.exp(x[:1024] * 1j)
        seen.add(b"".join(result.numpy().tobytes() for result in results))
    assert len(seen) == 1


def on_three_threads(work):
    """Runs a loop whose three blocks wait for each other, so that each needs its own thread."""
    together = threading.Barrier(3, timeout=30)

    def run(block):
        together.wait()
        work()

    threads.share_out(run, range(3))


def test_every_thread_takes_part_and_keeps_the_callers_errstate():
    seen = {}
    with np.errstate(over="raise", divide="ignore"):
        on_three_threads(lambda: seen.update({threading.get_ident(): np.geterr()}))
        assert list(seen.values()) == [np.geterr()] * 3


def test_an_error_in_a_pool_thread_reaches_the_caller():
    def fail_in_the_pool():
        if threading.current_thread().name.startswith("farhand-kernel"):
            raise FloatingPointError

    with pytest.raises(FloatingPointError):
        on_three_threads(fail_in_the_pool)


def test_a_kernel_does_not_wait_for_a_pool_that_another_is_using():
    occupied, finished = threading.Barrier(4, timeout=30), threading.Event()
    x = np.ones(SIZE)
    references = sys.getrefcount(x)
    with ThreadPoolExecutor(1) as other_session:
        busy = other_session.submit(on_three_threads, lambda: (occupied.wait(), finished.wait(30)))
        occupied.wait()
        assert Fold(np.sum, np.sum, (0,))(x) == SIZE
        # Nor does its unstarted share of the work hold the operand, which would stop its reuse.
        assert sys.getrefcount(x) == references
        assert not busy.done()
        finished.set()
        busy.result()


def test_a_worker_wakes_blas_threads_only_for_large_ops(monkeypatch):
    libraries = threadpoolctl.ThreadpoolController().select(user_api="blas")
    if not libraries.lib_controllers:
        pytest.skip("this NumPy's BLAS has no setting for its threads")

    def blas_threads():
        return max(library.num_threads for library in libraries.lib_controllers)

    def during_an_op(size, meanwhile=lambda: None):
        def kernel(xp, x):
            meanwhile()
            return np.int64(blas_threads())

        op = OpDef(name="probe", infer=lambda x: fh.TensorSpec((), "int64"), kernel=kernel)
        return Plan(op, [fh.TensorSpec([size], "int8")], {}, np).run([None])[0]

    monkeypatch.setattr(blas, "_libraries", [])
    with libraries.limit(limits=2):
        assert during_an_op(10) == 2
        blas.ration_threads()
        assert [during_an_op(size) for size in (10, SIZE, 10)] == [1, 2, 1]
        assert during_an_op(SIZE, meanwhile=lambda: during_an_op(SIZE)) == 2
        with ThreadPoolExecutor() as executor:  # as on a worker
            assert executor.submit(during_an_op, SIZE).result() == 2
        with pytest.raises(ZeroDivisionError):
            during_an_op(SIZE, meanwhile=lambda: 1 / 0)
        assert blas_threads() == 1


def test_the_thread_count_is_at_least_one():
    with pytest.raises(ValueError, match="at least 1, not 0"):
        threads.set_thread_count(0)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_a_long_temporary_is_sorted_like_any_other_line(device, dtype):
    x = np.random.default_rng(0).choice([-2.5, -0.0, 0.0, 1, 7], 1 << 19).astype(dtype)
    given = fh.asarray(x)
    assert fh.sort(given.copy()).numpy().tobytes() == np.sort(x, stable=True).tobytes()
    assert given.numpy().tobytes() == x.tobytes()
