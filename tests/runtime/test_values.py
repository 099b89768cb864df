"""What goes to a worker comes back the same, and belongs to the caller."""

import collections

import numpy as np
import psutil
import pytest

import farhand as fh
from farhand_core.transfer.chunks import CHUNK_BYTES
from farhand_core.transfer.wire import INLINE_BYTES
from tests.oracle import ALL_DTYPES
from tests.support import PS, W0, W1

LAYOUTS = {
    "c": lambda a: a,
    "fortran": np.asfortranarray,
    "strided": lambda a: a[::2, 1::3],
    "reversed": lambda a: a[::-1, ::-1],
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "swapped": lambda a: a if a.dtype.kind == "V" else a.astype(a.dtype.newbyteorder()),
    "unaligned": lambda a: np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1),
    "0-d": lambda a: a[1, 1, ...],
    "empty": lambda a: a[:0],
    "empty inside": lambda a: a[:, :0],
}


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype.name) == (expected.shape, expected.dtype.name)
    assert actual.tobytes() == expected.astype(actual.dtype).tobytes()


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
@pytest.mark.parametrize("side", [6, 1500], ids=["in the batch", "in chunks"])
@pytest.mark.sampled
def test_any_layout_goes_up_across_and_down(session, dtype, side):
    base = np.random.default_rng(0).integers(0, 100, (side, side // 2)).astype(dtype)
    for lay_out in LAYOUTS.values():
        source = lay_out(base)
        tensor = fh.asarray(source, device=W0)
        assert_same(tensor.numpy(), source)
        assert_same(tensor.to_device(W1).numpy(), source)


@pytest.mark.parametrize("nbytes", [INLINE_BYTES, CHUNK_BYTES, 3 * CHUNK_BYTES])
@pytest.mark.parametrize("extra", [-1, 0, 1])
def test_sizes_at_the_boundaries(session, nbytes, extra):
    source = np.random.default_rng(1).integers(0, 256, nbytes + extra, dtype=np.uint8)
    assert_same(fh.asarray(source, device=W0).to_device(W1).numpy(), source)


@pytest.mark.parametrize("shape", [(3, 4), (2, 400_000), (400_000, 2)])
def test_a_view_on_the_worker_is_sent_in_order(session, shape):
    source = np.arange(np.prod(shape), dtype=np.float64).reshape(shape)
    view = fh.asarray(source, device=W0).T[::-1]
    assert_same(view.numpy(), source.T[::-1])
    assert_same(view.to_device(W1).numpy(), source.T[::-1])


@pytest.mark.parametrize("size", [4, 1_000_000])
def test_source_and_result_are_the_callers_own(device, size):
    source = np.ones(size)
    tensor = fh.asarray(source)
    source[:] = 2
    result = tensor.numpy()
    assert result.flags.writeable and result.flags.owndata and (result == 1).all()
    result[:] = 3
    assert (tensor.numpy() == 1).all()


@pytest.mark.parametrize(
    "scalar",
    [True, 0, -1, 2**63 - 1, -(2**63), 2**63, 10**40, -(10**40), -0.0, np.inf, 5e-324, 1 - 2j],
)
def test_python_scalars_arrive_exactly(device, scalar):
    assert_same((fh.ones(2) * scalar).numpy(), np.ones(2) * scalar)


def test_fetch_keeps_the_form_of_a_tree(session):
    Pair = collections.namedtuple("Pair", "small large")
    pair = Pair(fh.arange(3, device=W0), fh.ones(100_000, device=W1))
    tree = fh.fetch({"pair": pair, "rest": [fh.asarray(7), "text", None, pair.small]})
    assert tree["pair"].small.tolist() == [0, 1, 2]
    assert tree["pair"].large.sum() == 100_000
    assert tree["rest"][:3] == [7, "text", None]
    assert not np.shares_memory(tree["rest"][3], tree["pair"].small)


def test_fetch_of_more_than_a_message_holds(session):
    tensors = [fh.full(30_000, i, dtype=fh.int64, device=PS) for i in range(400)]
    assert [array[-1] for array in fh.fetch(tensors)] == list(range(400))


def test_a_copy_between_workers_avoids_the_client(session, monkeypatch):
    x = fh.arange(1_000_000, device=W0)
    with monkeypatch.context() as patch:
        patch.setattr(type(x.device), "_download", None)
        copy = x.to_device(W1)
        copy.handle.wait()
    assert str(copy.device) == "/job:worker/replica:0/task:1/device:CPU:0"
    assert int(copy[-1]) == 999_999


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_tensor_past_two_gibibytes():
    size = 5 << 26  # 2.5 GiB of int64
    with fh.LocalCluster(2, memory_limit="3GiB") as cluster, fh.connect(cluster):
        tensor = fh.asarray(np.arange(size), device=W0).to_device(W1)
        result = tensor.numpy()
    for start in range(0, size, 1 << 24):
        assert np.array_equal(result[start : start + (1 << 24)], np.arange(1 << 24) + start)


@pytest.mark.slow
def test_a_million_ops_leave_memory_flat():
    with fh.LocalCluster(1) as cluster, fh.connect(cluster), fh.device(W0):
        processes = [psutil.Process(), psutil.Process(cluster.pid(W0))]

        def run(count):
            x, table = fh.zeros(16), fh.arange(1000.0)
            for i in range(count // 4):
                x = x * 0.5 + i + table[i % 1000]
            x.numpy()
            return np.array([process.memory_info().rss for process in processes])

        before = run(200_000)
        assert (run(1_000_000) - before < 8 << 20).all()
