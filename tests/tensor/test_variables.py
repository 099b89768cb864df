import copy
import os
import pickle
import subprocess
import sys
import threading
import uuid

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import farhand as fh
from tests.support import PS, W0, W1


@pytest.fixture
def name():
    return f"variable-{uuid.uuid4()}"


def test_updates(device):
    v = fh.Variable([[1, 2], [3, 4]], dtype=fh.float32)
    assert (v.shape, v.dtype, v.device, v.shared_name) == ((2, 2), fh.float32, device, None)
    assert v.assign_add([10, 20]).assign_sub(1) is v
    assert_array_equal(v, [[10, 21], [12, 23]])
    v.assign(0.5).scatter_add([1, -1, 0], [[1], [2], [4]])
    assert_array_equal(v, np.float32([[4.5, 4.5], [3.5, 3.5]]), strict=True)


def test_operators_and_indexing_update_it_as_they_would_an_array(device):
    v, array = fh.Variable(np.arange(6.0).reshape(2, 3)), np.arange(6.0).reshape(2, 3)
    for x in (v, array):
        x += 1
        x *= x
        x[0] = x[1]
        x[1, 1:] -= 3
        x[[0, 1], [2, 0]] = [7, 8]
        x[x > 21] = 0
    assert_array_equal(v, array)


def test_reads_are_snapshots(device):
    first = fh.zeros((2, 2))
    v = fh.Variable(first)
    snapshots = first, v.read(), v[0], v.T, v.to_device(device)
    v.assign_add(1)
    for earlier in snapshots:
        assert not fh.any(earlier)
    written = v.read()
    written += 5
    v.assign(written)
    written += 5
    assert_array_equal(v, np.full((2, 2), 6))


def test_a_write_that_could_not_reach_it_is_refused():
    v = fh.Variable(np.zeros((2, 2)))
    for view in (v[0], v.T, v.reshape(4)[1:]):
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 1


def test_an_update_is_in_place_unless_a_snapshot_shares_the_memory():
    v = fh.Variable(np.zeros((4, 2)))
    optimizer = fh.optim.Adam()

    def address():
        return v._cell.array.read().ctypes.data

    first = address()
    v.assign_add(1).scatter_add([0], 1).assign(3)
    v[1] = 2
    optimizer.apply(np.ones((4, 2)), v)
    assert address() == first
    snapshot = v.read()
    v.assign_add(1)
    assert address() != first
    assert_array_equal(v, snapshot + 1)


def test_it_hashes_by_identity_and_copies_apart():
    v = fh.Variable([1.0, 2.0])
    twin = copy.deepcopy(v).assign(0)
    assert {v: "v", twin: "twin"}[v] == "v"
    assert_array_equal(v, [1, 2])
    assert_array_equal(pickle.loads(pickle.dumps(v)).assign_add(1), [2, 3])
    assert "Variable" in repr(v)


@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (lambda v: v.assign([1, 2, 3]), ValueError, r"assign_variable.*\(3,\).*\(2,\)"),
        (lambda v: v.assign_add(np.ones((2, 2), int)), ValueError, "broadcast"),
        (lambda v: v.assign(0.5), TypeError, "float64"),
        (lambda v: v.assign("text"), TypeError, "str"),
        (lambda v: v.scatter_add([0.5], 1), TypeError, "integers"),
        (lambda v: v.__itruediv__(2), TypeError, "float64"),
        (lambda v: v.assign_add(2**70), OverflowError, "assign_add"),
        (lambda v: v.scatter_add([0, 2], 1), IndexError, "row 2"),
        (lambda v: v.__setitem__(fh.asarray([0, 2]), 9), IndexError, "2"),
        (lambda v: v.__ipow__(fh.asarray([2, -1])), ValueError, "negative"),
    ],
)
def test_a_failed_update_changes_nothing(device, session, update, error, message):
    v = fh.Variable([3, 4])
    with pytest.raises(error, match=message):
        update(v)
        session.sync()
    assert_array_equal(v.assign_add(1), [4, 5])


@pytest.mark.parametrize("value", [300, [300], -1])
def test_python_ints_that_do_not_fit_are_not_wrapped(value):
    with pytest.raises(OverflowError):
        fh.Variable([0], dtype=fh.uint8).assign(value)


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("v[0, 0] += 1", [[1, 0], [0, 0]]),
        ("v[1] -= 1", [[0, 0], [-1, -1]]),
        ("v[:, 1:] += 1", [[0, 1], [0, 1]]),
        ("v[1][1:] += 1", [[0, 0], [0, 1]]),
        ("v[[1, 1]] += 1", [[0, 0], [1, 1]]),
        ("v[mask] += 1", [[1, 0], [0, 1]]),
        ("v[one] += 1", [[0, 0], [1, 1]]),
        ("v[one, one] += 1", [[0, 0], [0, 1]]),
        ("row = v.T[0]; row += 1", [[1, 0], [1, 0]]),
    ],
)
def test_sessions_that_update_one_part_lose_none_of_each_others_updates(
    cluster, session, statement, expected
):
    def one_after_an_intrusion():
        """Python calls this between the statement's read and its write."""
        session.sync()
        with fh.connect(cluster):
            fh.Variable(np.zeros((2, 2)), shared_name="parts", device=PS).assign_add(10)
        return 1

    v = fh.Variable(np.zeros((2, 2)), shared_name="parts", device=PS)
    names = {"v": v, "one": fh.asarray(1, device=PS), "mask": fh.eye(2, dtype=bool, device=PS)}
    exec(statement.replace("= 1", "= value()"), {"value": one_after_an_intrusion}, names)
    assert_array_equal(v, np.add(expected, 10))
    v.delete()


def test_a_copy_of_a_part_is_changed_and_written_back_as_in_numpy(device):
    for v in (np.arange(4.0).reshape(2, 2), fh.Variable(np.arange(4.0).reshape(2, 2))):
        element, rows, flat = v[0, 1], v[[1]], v.T.reshape(4)
        element += 5
        rows *= 2
        flat += 100
        v += 10
        v[0, 1] = element
        v[[1]] = rows
        assert_array_equal(v, [[10, 6], [4, 6]])


def test_placement(session):
    v = fh.Variable(np.ones(100), device=PS)
    with fh.device(W0):
        assert "worker" in str(fh.Variable(v).device)
        assert "worker" in str((v + 1).device)
        assert v.assign_add(fh.ones(100)).read().device == v.device
    assert (v + 1).device == (v + np.ones(100)).device == fh.Variable(v).device == v.device
    small = fh.ones(1, device=W1)
    assert (v * small).device == (v[1:] * small).device == (v.T * small).device == small.device


def test_a_variable_used_twice_is_read_afresh(session):
    v, x = fh.Variable(1.0, device=PS), fh.asarray(1.0, device=W0)
    assert (x * v, x * v.assign(2)) == (1, 2)


def test_deleting(device):
    v = fh.Variable([1.0])
    snapshot = v.read()
    v.delete()
    assert_array_equal(snapshot, [1])
    with pytest.raises(RuntimeError, match="deleted"):
        v.numpy()
    with pytest.raises(LookupError, match="deleted already"):
        v.delete()


def test_a_shared_name_attaches_to_what_is_there(device, name):
    first = fh.Variable([1.0, 2.0], shared_name=name)
    second = fh.Variable([0.0, 0.0], shared_name=name).assign_add(1)
    assert_array_equal(first, [2, 3])
    with pytest.raises(ValueError, match=rf"{name}.*float64 of shape \(2,\).*\(3,\)"):
        fh.Variable(np.zeros(3), shared_name=name)
    with pytest.raises(ValueError, match="not int64"):
        fh.Variable([0, 0], shared_name=name)
    second.delete()
    again = fh.Variable(7, shared_name=name)
    with pytest.raises(RuntimeError, match=f"{name}.*deleted"):
        first.numpy()
    assert again == 7
    again.delete()


@pytest.mark.parametrize(
    ("bad", "error"), [("", ValueError), ("x" * 2000, ValueError), (3, TypeError)]
)
def test_bad_shared_names(bad, error):
    with pytest.raises(error, match="a name"):
        fh.Variable(0, shared_name=bad)


def test_a_shared_variable_outlives_its_session_and_is_counted(cluster, session, name):
    before = session.stats(PS)
    with fh.connect(cluster):
        fh.Variable(np.ones(1000), shared_name=name, device=PS).assign_add(1)
    after = session.stats(PS)
    assert after.live_tensors - before.live_tensors == 1
    assert after.live_bytes - before.live_bytes == 8000
    v = fh.Variable(np.zeros(1000), shared_name=name, device=PS)
    assert fh.all(v == 2)
    v.delete()
    assert session.stats(PS).live_bytes == before.live_bytes


def test_a_copy_on_write_past_the_memory_limit_fails_cleanly():
    with (
        fh.LocalCluster(1, memory_limit=12 << 20, spill_limit=0) as cluster,
        fh.connect(cluster) as session,
    ):
        v = fh.Variable(fh.zeros(1 << 20, device=W0)).assign_add(1)
        snapshot = v.read()
        v.assign_add(1)
        with pytest.raises(MemoryError):
            session.sync()
        del snapshot
        assert fh.max(v.assign_add(10)) == 11


CLIENT = """
import sys
import numpy as np
import farhand as fh

with fh.connect(sys.argv[1]), fh.device("/job:ps/task:0"):
    total = fh.Variable(np.zeros(20_000, np.int64), shared_name=sys.argv[2])
    print("ready", flush=True)
    input()
    spreads = []
    for step in range(1000):
        total.assign_add(1)
        if step % 10 == 0:
            snapshot = total.read()
            spreads.append(fh.max(snapshot) - fh.min(snapshot))
    assert not any(fh.fetch(spreads)), "a read saw half an update"
"""


@pytest.mark.slow
def test_four_processes_add_to_one_variable_exactly(cluster, session, name):
    # The variable is large enough for NumPy to let other threads run while it adds.
    command = [sys.executable, "-c", CLIENT, cluster.address, name]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"FARHAND_TOKEN": cluster.token}
    clients = [subprocess.Popen(command, env=environment, **options) for _ in range(4)]
    try:
        assert [client.stdout.readline() for client in clients] == ["ready\n"] * 4
        for client in clients:
            print(file=client.stdin, flush=True)
        assert [client.wait(60) for client in clients] == [0] * 4
    finally:
        for client in clients:
            client.kill()
            client.communicate()
    total = fh.Variable(np.zeros(20_000, np.int64), shared_name=name, device=PS)
    assert_array_equal(total, 4000)
    total.delete()


def test_threads_add_to_one_variable_exactly(device):
    total = fh.Variable(np.zeros(20_000))

    def add():
        for _ in range(200):
            total.assign_add(1).read()

    threads = [threading.Thread(target=add) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_array_equal(total.numpy(), 800)


def test_the_variable_ops_refuse_a_plain_tensor(device):
    with pytest.raises(TypeError, match="variable's handle"):
        fh.apply_op("read_variable", fh.ones(2)).numpy()
