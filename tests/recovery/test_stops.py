"""A worker that is asked to stop loses nothing, and one that dies is started again."""

import logging
import os
import signal
import threading

import numpy as np
import pytest

import farhand as fh
from farhand._cluster import nurse
from farhand.errors import WorkerLostError
from tests.commands import run
from tests.faults.rig import TOKEN, full_name, large, meanwhile
from tests.recovery.support import host_of
from tests.support import W0, W1, wait_until


def stop(*workers):
    for worker in workers:
        os.kill(worker.daemon.pid, signal.SIGTERM)
    wait_until(lambda: all(worker.daemon.status == 0 for worker in workers), 15)


def counter(name="count", device=W0):
    return fh.Variable(np.zeros(3), device=device, shared_name=name)


def test_a_rolling_restart_is_invisible(pair, session, caplog):
    mine, theirs = counter(), counter(device=W1)  # each task has its own names
    weights = fh.Variable(np.ones(20_000), device=W0, shared_name="weights")
    local, adam, local_adam = fh.Variable(np.ones(20_000)), fh.optim.Adam(0.1), fh.optim.Adam(0.1)
    with fh.Mesh(session.devices(), min_shard_bytes=64) as mesh:
        x = mesh.shard(large(4), "all")
    session.publish("data", x)
    is_over = threading.Event()

    def count_too(shared):
        with other:
            steps = 0
            while not is_over.wait(0.005):
                shared.assign_add(1)
                steps += 1
        return steps

    def roll():
        for worker in pair.workers:
            stop(worker)
            worker.restart()

    other = pair.connect()
    rival = meanwhile(count_too, counter(device=other.devices()[0]))
    rolling, steps = meanwhile(roll), 0
    try:
        while not rolling.done():
            steps += 1
            for variable in (mine, theirs):
                variable.assign_add(1)
            adam.apply([fh.sin(weights)], [weights])
            local_adam.apply([fh.sin(local)], [local])
            x[:5] += 1
            assert int(x[0]) == steps
            is_over.wait(0.02)
        rolling.result()
    finally:
        is_over.set()
    total = steps + rival.result()
    assert (mine.tolist(), theirs.tolist()) == ([total] * 3, [steps] * 3)
    np.testing.assert_array_equal(weights.numpy(), local.numpy())
    assert not [record for record in caplog.records if record.levelno > logging.INFO]
    with pair.connect() as late:
        first, second = late.devices()
        assert counter(device=first).tolist() == [total] * 3
        np.testing.assert_array_equal((data := late.open("data")).numpy(), large(4))
        assert late.stats(first).live_bytes > 1 << 21 < late.stats(second).live_bytes
        late.unpublish("data")
        del data
    for variable in (mine, theirs, weights):
        variable.delete()


def test_drain_leaves_it_all_with_the_others(pair, session):
    count, x = counter(), fh.asarray(large(), device=W0)
    count.assign_add(2)
    session.publish("x", x + 1)

    def drain(task):
        return run("drain", task, "--coordinator", pair.target, FARHAND_TOKEN=TOKEN)

    done = drain(W0)
    assert done.returncode == 0 and f"{full_name(1)} has the shared" in done.stdout, done
    wait_until(lambda: pair.workers[0].daemon.status == 0)
    counter().assign_add(1)
    counter("new").assign_add(7)
    assert count.tolist() == [3] * 3 and host_of(x) == full_name(1)
    np.testing.assert_array_equal(session.open("x").numpy(), x.numpy() + 1)
    assert "is not a running worker" in drain(W0).stderr

    pair.workers[0].restart()
    assert counter("new").tolist() == [7] * 3 and host_of(x) == full_name(0)
    session.unpublish("x")
    count.delete()
    counter("new").delete()


def test_an_heir_frees_the_variables_that_it_has_given_back(pair, session):
    count, before = counter(), session.stats(W1).live_bytes
    assert count.tolist() == [0] * 3
    stop(pair.workers[0])
    count.assign_add(1)
    assert count.tolist() == [1] * 3 and session.stats(W1).live_bytes > before
    pair.workers[0].restart()
    wait_until(lambda: host_of(count) == full_name(0))
    wait_until(lambda: session.stats(W1).live_bytes <= before)
    assert count.tolist() == [1] * 3
    count.delete()


def test_a_name_is_found_all_the_while_that_it_moves(pair, session):
    session.publish("moving", [fh.ones(3, device=W0), fh.zeros(3, device=W1)])
    session.publish("whole", fh.asarray(large(), device=W0))

    def roll():
        stop(pair.workers[0])
        pair.workers[0].restart()

    rolling = meanwhile(roll)
    try:
        while not rolling.done():
            assert [x.tolist() for x in session.open("moving")] == [[1] * 3, [0] * 3]
            assert session.open("whole")[7] == 7
    finally:
        rolling.result()
    assert session.published() == ["moving", "whole"]
    for name in session.published():
        session.unpublish(name)


def test_when_all_stop_at_once_it_waits_on_the_disk(pair, session):
    counts = [counter(device=task) for task in (W0, W1)]
    for count in counts:
        count.assign_add(fh.ones(3, device=W0) + fh.ones(3, device=W1))
    session.sync()
    stop(*pair.workers)
    for worker in pair.workers:
        worker.launch()
    for worker in pair.workers:
        worker.wait()
    for count in counts:
        count.assign_add(1)
        assert count.tolist() == counter(device=count.device).tolist() == [3] * 3
        count.delete()


def test_a_session_that_is_too_slow_to_move_repeats_no_update(pair, gate):
    rig = pair.borrowed()
    with rig:
        (worker,) = rig.start(1, grace=0.5)
        session, task = rig.connect(), full_name(2)
        count, x = counter(device=task), fh.ones(3, device=task)
        count.assign_add(1)
        held = gate(x)
        gate.wait_until_reached()
        stop(worker)
        gate.open()
        assert held.tolist() == [1] * 3
        with pytest.raises(WorkerLostError, match="shared variable"):
            count.numpy()
        with rig.connect():
            worker.restart()
            assert counter(device=task).tolist() == [1] * 3
        session.cancel()


def test_a_local_cluster_restarts_the_dead_for_a_while(monkeypatch, caplog):
    monkeypatch.setattr(nurse, "RESTARTS", 1)
    with fh.LocalCluster(1) as cluster:
        with fh.connect(cluster):
            x = fh.arange(3, device=W0)
            os.kill(cluster.pid(W0), signal.SIGKILL)
            assert (x + 1).tolist() == [1, 2, 3]
        os.kill(last := cluster.pid(W0), signal.SIGKILL)
        wait_until(lambda: "it stays down" in caplog.text)
        assert cluster.pid(W0) == last
