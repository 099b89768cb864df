"""Device names, scopes and where an op runs."""

import pickle
import threading

import numpy as np
import pytest

import farhand as fh
from farhand._runtime.scope import current_scope
from farhand_core.names import DeviceName
from tests.support import PS, W0, W1

LOCAL = "/job:localhost/replica:0/task:0/device:CPU:0"


def task_of(tensor):
    name = DeviceName.parse(str(tensor.device))
    return f"/job:{name.job}/task:{name.task}"


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("/job:w/replica:0/task:1/device:CPU:0", "/job:w/replica:0/task:1/device:CPU:0"),
        ("/cpu:0", "/device:CPU:0"),
        ("GPU:1", "/device:GPU:1"),
        ("/device:cpu:0", "/device:CPU:0"),
        ("/task:3/job:w", "/job:w/task:3"),
        ("/job:*/task:2/device:Gpu", "/task:2/device:GPU:*"),
        ("", ""),
    ],
)
def test_names_are_normalised(text, canonical):
    assert str(DeviceName.parse(text)) == canonical


@pytest.mark.parametrize(
    "text", ["worker", "/job:a/job:b", "/task:-1", "/task:x", "/cpu:0/gpu:0", "/tsk:0", "/job:"]
)
def test_a_bad_name_is_quoted_at_the_call(text):
    with pytest.raises(ValueError, match=repr(text)):
        fh.device(text)


def test_an_unknown_task_or_device_lists_those_there_are(session):
    with pytest.raises(ValueError, match=r"/job:worker/task:7.*/job:worker/replica:0/task:1"):
        fh.device("/job:worker/task:7")
    with pytest.raises(ValueError, match=r"GPU:99.*task:0/device:CPU:0"):
        fh.zeros(1, device=W0 + "/gpu:99")
    with pytest.raises(ValueError, match="ps or worker"):
        fh.zeros(1, device="/task:0")


def test_connecting_leaves_the_default_device_local(session):
    assert str(fh.ones(1).device) == LOCAL
    assert [task_of(fh.ones(1, device=d)) for d in session.devices()] == [PS, W0, W1]


def test_scopes_merge_field_by_field(session):
    with fh.device("/job:worker"):
        assert task_of(fh.ones(1)) == W0
        with fh.device("/task:1"), fh.device("/cpu:0"):
            assert task_of(fh.ones(1)) == W1
            assert task_of(fh.ones(1, device="/task:0")) == W0
            with fh.device(None):
                assert str(fh.ones(1).device) == LOCAL
            with fh.device("/job:localhost"):
                assert str(fh.ones(1).device) == LOCAL
        assert task_of(fh.ones(1)) == W0


def test_scopes_left_out_of_order_raise():
    def leave_out_of_order():
        outer, inner = fh.device("/cpu:0"), fh.device("/cpu:0")
        outer.__enter__()
        inner.__enter__()
        outer.__exit__(None, None, None)

    with pytest.raises(RuntimeError, match="reverse order"):
        leave_out_of_order()
    assert current_scope().name is None


def test_a_scope_belongs_to_its_thread_and_the_default_to_the_process(session):
    seen = []
    fh.set_default_device(PS)
    with fh.device(W1):
        thread = threading.Thread(target=lambda: seen.append(task_of(fh.ones(1))))
        thread.start()
        thread.join()
    assert seen == [PS]


def test_scope_then_remote_then_larger_decides(session):
    small, large = fh.ones(1, device=W0), fh.ones(9, device=W1)
    assert task_of(fh.ones(900) + small) == task_of(np.ones(900) + small) == W0
    assert task_of(small + large) == task_of(large + small) == W1
    with fh.device(PS):
        total = small + large
    assert task_of(total) == PS
    assert total.tolist() == [2] * 9


def test_a_write_runs_where_the_tensor_lives(session):
    x = fh.zeros(3, device=W0)
    with fh.device(W1):
        x += fh.ones(3)
        x[0] = 5
    assert task_of(x) == W0
    assert x.tolist() == [5, 1, 1]


def test_a_copy_is_remembered_until_the_value_changes(session):
    x, y = fh.ones(2, device=W0), fh.ones((2, 2), device=W1)
    before = session.stats(W1).live_tensors
    for _ in range(5):
        (x + y).handle.wait()
    assert session.stats(W1).live_tensors == before + 1
    x += 1
    assert session.stats(W1).live_tensors == before
    assert (x + y).tolist() == [[3, 3], [3, 3]]


def test_only_the_indexed_part_travels(session):
    x = fh.arange(100_000, device=W0)
    before = session.stats(W1).live_bytes
    with fh.device(W1):
        part = x[10:12]
    assert session.stats(W1).live_bytes == before + 16
    part += 1
    assert (task_of(part), part.tolist(), x[9:13].tolist()) == (W1, [11, 12], [9, 11, 12, 12])


def test_copy_policies(session):
    x, y = fh.ones(2, device=W0), fh.ones((2, 2), device=W1)
    session.copy_policy = "explicit"
    with pytest.raises(ValueError, match=r"add runs on .*task:1.* is on .*task:0.*to_device"):
        x + y
    assert (x.to_device(W1) + y + 1).sum() == 12
    session.copy_policy = "warn"
    with pytest.warns(UserWarning, match="is copied") as caught:
        x + y
    assert caught[0].filename == __file__
    with pytest.raises(ValueError, match="silent"):
        session.copy_policy = "loud"


def test_devices_compare_by_name_and_session(session, cluster):
    mine = fh.ones(1, device=W0)
    assert mine.device == fh.find_device(W0) != fh.find_device(W1)
    with fh.connect(cluster):
        theirs = fh.ones(1, device=W0)
        assert theirs.device != mine.device
        assert (theirs + mine).tolist() == [2]
    assert fh.find_device(W0) == mine.device


def test_an_operation_is_reusable(session):
    op = fh.Operation("reshape").set_attr("shape", [2, 2]).set_device(W1)
    first = op.add_input(np.arange(4)).execute()
    second = op.clear().add_input(fh.ones(4, device=W0)).execute()
    assert (task_of(first), first.tolist()) == (W1, [[0, 1], [2, 3]])
    assert (task_of(second), second.tolist()) == (W1, [[1, 1], [1, 1]])
    with pytest.raises(TypeError, match="reshape"):
        op.clear().execute()
    with pytest.raises(TypeError, match="'shape' is a dict"):
        op.set_attr("shape", {})
    with pytest.raises(LookupError, match="did you mean 'matmul'"):
        fh.Operation("matmull")


def test_a_task_name_is_its_string_and_sorts_by_number(session):
    task = fh.ones(1, device=W1).device.task
    assert task == "/job:worker/replica:0/task:1"
    assert (task.job, task.replica, task.task) == ("worker", 0, 1)
    assert fh.ones(1, device=task).device.task == task
    assert pickle.loads(pickle.dumps(task)).task == 1
    spec = fh.ClusterSpec({"worker": {10: "a:1", 2: "b:1"}})
    assert [name.task for name in sorted(spec.tasks, reverse=True)] == [10, 2]


def test_a_device_equals_the_names_that_fit_it(session):
    device = fh.ones(1, device=W1).device
    assert all(device == name for name in (W1, str(device), "/job:worker", "/task:1/cpu:0"))
    assert all(device != name for name in (W0, "/job:ps", f"{W1}/gpu:0", "cpu", None))
    with pytest.raises(ValueError, match="not a device name"):
        device == "/job:worker/tsk:1"  # noqa: B015
