"""Busy and idle are not dead, and the coordinator is not needed to compute."""

import time

import numpy as np
import pytest

import farhand as fh
from tests.faults.rig import GRACE, SHORT, large, meanwhile, within
from tests.marks import slow
from tests.support import W0, W1, wait_until

OUTLASTING = pytest.mark.parametrize(("timeout", "seconds"), [(SHORT, 1.5 * SHORT), slow(10, 30)])


def states_seen(session):
    """Returns a set that gathers every state that the coordinator gives any task."""
    seen = set()
    agent = session.manager.coordination_agent
    agent.watch(lambda members: seen.update(str(member.state) for member in members.values()))
    return seen


@OUTLASTING
def test_a_worker_that_holds_the_gil_past_the_timeout_is_not_lost(rig, timeout, seconds):
    rig.start(2, coordinator=True, heartbeat_timeout=timeout)
    session = rig.connect(keep_alive_secs=timeout)
    seen = states_seen(session)
    x = fh.asarray(large(), device=W0)
    session.devices()

    start = time.monotonic()
    held = fh.apply_op("hog", x, seconds=seconds)
    results = [
        meanwhile(held.numpy),
        meanwhile(held.to_device(W1).numpy),
        meanwhile(lambda: fh.asarray(large(), device=x.device).numpy()),
    ]
    assert session.manager.check_remote_alive(W0)
    rig.connect()
    assert fh.ones(2, device=W0).numpy().tolist() == [1, 1]
    for result in results:
        assert np.array_equal(result.result(), large())
    assert time.monotonic() - start >= seconds
    assert seen <= {"alive"}


@OUTLASTING
def test_a_client_that_holds_the_gil_past_the_timeout_keeps_its_tensors(rig, timeout, seconds):
    rig.start(1, coordinator=True, heartbeat_timeout=timeout)
    seen = states_seen(rig.connect())
    client = rig.script(f"""
        connect(keep_alive_secs=0.1, task="/job:client/task:0")
        x = fh.arange(1 << 22, device=W0)
        x.handle.wait()
        read = x.device._download([x.handle])
        tests.faults.plugin.hold_gil({seconds})
        print(read()[0][-1], int(x[-1]))
    """)
    assert client.communicate() == ("4194303 4194303\n", "")
    assert seen <= {"alive", "left"}


def test_a_client_that_is_idle_for_ten_leases_keeps_its_tensors(shared):
    shared.connect(keep_alive_secs=0.05)
    x = fh.asarray([1, 2], device=W0)
    x.handle.wait()
    time.sleep(0.5)
    assert x.numpy().tolist() == [1, 2]


def test_a_killed_client_is_freed_when_its_lease_ends(shared, gate):
    observer = shared.connect()
    client = shared.script(f"""
        connect(keep_alive_secs=0.5)
        x, y = fh.ones(1 << 20, device=W0), fh.ones(1 << 20, device=W1)
        y.handle.wait()
        waiting = fh.apply_op("gate", x, folder={str(gate.folder)!r}).to_device(W1)
        print(flush=True)
        waiting.numpy()
    """)
    client.stdout.readline()
    gate.wait_until_reached()
    assert observer.stats(W1).live_bytes >= 8 << 20

    killed = time.monotonic()
    client.kill()
    wait_until(lambda: observer.stats(W1).live_bytes == 0)
    assert time.monotonic() - killed >= 0.5
    gate.open()
    wait_until(lambda: observer.stats(W0).live_bytes == 0)
    wait_until(lambda: observer.stats(W0).sessions == observer.stats(W1).sessions == 1)


@pytest.mark.slow
def test_a_frozen_client_is_freed_too(rig):
    rig.start(1, heartbeat_timeout=SHORT)
    observer = rig.connect()
    client = rig.script("""
        import signal
        connect(keep_alive_secs=0.1)
        x = fh.ones(1 << 20, device=W0)
        x.handle.wait()
        print(flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
    """)
    client.stdout.readline()
    with within(SHORT + GRACE):
        wait_until(lambda: observer.stats(W0).live_bytes == 0)


def test_ops_go_on_without_the_coordinator_and_after_it_returns(rig):
    first, _ = rig.start(2, coordinator=True)
    session = rig.connect()
    agent = session.manager.coordination_agent
    x = fh.asarray([1, 2], device=W0)

    rig.coordinator.kill()
    y = (x + 1).to_device(W1)  # neither this process nor that worker has dialled the other yet
    assert y.numpy().tolist() == [2, 3]
    session.sync()

    rig.coordinator.restart()  # with nothing stored, so the workers must register again
    assert (y + 1).to_device(W0).numpy().tolist() == [3, 4]
    agent.wait_for_all_tasks({"worker": 2}, timeout=20)
    assert len(session.devices()) == 2
    assert x.numpy().tolist() == [1, 2]

    first.restart(move=True)
    assert y.to_device(W0).numpy().tolist() == [2, 3]


@pytest.mark.slow
def test_a_worker_that_restarts_while_the_coordinator_is_down_serves_and_is_copied_from(rig):
    first, _ = rig.start(2, coordinator=True)
    session = rig.connect()
    rig.coordinator.kill()
    first.kill()
    first.launch()
    wait_until(lambda: session.manager.check_remote_alive(W0))
    with within(GRACE):
        assert fh.ones(2, device=W0).to_device(W1).numpy().tolist() == [1, 1]
