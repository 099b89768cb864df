"""Clusters that change under a session, and sessions that change their cluster."""

import time

import pytest

import farhand as fh
from farhand._remote.attachment import Attachment
from farhand.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
    WorkerLostError,
)
from tests.faults.rig import GRACE, HOUR, full_name, large, meanwhile, within
from tests.support import W0, W1, wait_until


def tasks(session):
    return [str(device).removesuffix("/device:CPU:0") for device in session.devices()]


@pytest.mark.final_losses
def test_a_session_follows_workers_that_join_leave_and_return_elsewhere(rig):
    rig.start(1, coordinator=True, heartbeat_timeout=HOUR)
    session = rig.connect()
    kept = fh.asarray([1, 2], device=W0)
    with pytest.raises(InvalidArgumentError, match="no task matches"):
        kept.to_device(W1)

    (joiner,) = rig.start(1)
    old = kept.to_device(W1)
    assert old.to_device(W0).numpy().tolist() == [1, 2]
    assert tasks(session) == [full_name(0), full_name(1)]

    joiner.stop()
    assert tasks(session) == [full_name(0)]
    assert not session.manager.check_remote_alive(W1)
    for use in (old.numpy, lambda: kept.to_device(W1)):
        with pytest.raises(WorkerLostError, match=full_name(1)):
            use()

    joiner.restart(move=True)
    assert (kept.to_device(W1) + 1).to_device(W0).numpy().tolist() == [2, 3]
    assert tasks(session) == [full_name(0), full_name(1)]
    with pytest.raises(WorkerLostError, match="restarted"):
        old.numpy()


@pytest.mark.final_losses
def test_a_frozen_worker_is_given_up_as_soon_as_it_is_replaced(rig):
    (frozen,) = rig.start(1, coordinator=True, heartbeat_timeout=HOUR)
    rig.connect()
    old = fh.ones(2, device=W0)
    frozen.freeze()
    read = meanwhile(old.numpy)
    rig.start(1, task=0)
    with pytest.raises(WorkerLostError, match="restarted"):
        read.result(20)
    assert fh.ones(2, device=W0).numpy().tolist() == [1, 1]


@pytest.mark.final_losses
def test_updating_a_spec_adds_and_removes_workers_and_keeps_the_rest(shared):
    first, second = (worker.address for worker in shared.workers)
    observer = shared.connect()
    session = shared.connect({"worker": [first]})
    x = fh.asarray([1, 2], device=W0)

    session.manager.set_or_update_server_def({"worker": [first, second]})
    y = x.to_device(W1) + 1
    assert x.numpy().tolist() == [1, 2]

    queued = (x * 10).to_device(W1)
    session.manager.set_or_update_server_def({"worker": {1: second}})
    assert tasks(session) == [full_name(1)]
    assert (y + queued).numpy().tolist() == [12, 23]
    with pytest.raises(WorkerLostError, match=f"{full_name(0)} was removed"):
        x.numpy()
    with pytest.raises(InvalidArgumentError, match="no task matches"):
        y.to_device(W0)
    wait_until(lambda: observer.stats(W0).live_tensors == 0)

    session.manager.set_or_update_server_def({"worker": [first, second]})
    assert y.to_device(W0).numpy().tolist() == [2, 3]
    with pytest.raises(WorkerLostError, match="was removed"):
        x.numpy()


@pytest.mark.final_losses
def test_updating_a_spec_finds_a_worker_that_moved(rig):
    (worker,) = rig.start(1)
    session = rig.connect()
    old = fh.ones(2, device=W0)
    old.handle.wait()
    worker.restart(move=True)
    session.manager.set_or_update_server_def(rig.spec)
    assert fh.ones(2, device=W0).numpy().tolist() == [1, 1]
    with pytest.raises(WorkerLostError, match="restarted"):
        old.numpy()


def test_an_update_that_fails_changes_nothing(shared, gate):
    first, second = (worker.address for worker in shared.workers)
    nobody = shared.relay()
    nobody.close()
    session = shared.connect({"worker": [first]})
    update = session.manager.set_or_update_server_def
    x = fh.asarray([1, 2], device=W0)

    # The lease frees a session whose answer was still on its way when the update gave up.
    with within(GRACE), pytest.raises(UnavailableError, match=nobody.address):
        update({"ps": [nobody.address], "worker": {1: second}}, timeout=0.3, keep_alive_secs=1)
    with pytest.raises(InvalidArgumentError, match=f"there is {full_name(1)}"):
        update({"worker": [second]}, timeout=HOUR)
    held = gate(x)
    with pytest.raises(DeadlineExceededError, match=full_name(0)):
        update({"worker": {1: second}}, timeout=0.1)
    gate.open()
    assert tasks(session) == [full_name(0)]
    assert held.numpy().tolist() == [1, 2]

    update({"worker": [first, second]})
    assert x.to_device(W1).numpy().tolist() == [1, 2]
    wait_until(lambda: session.stats(W1).sessions == 1)


@pytest.mark.final_losses
def test_a_reset_drops_every_tensor_without_waiting_for_work(shared, gate):
    session = shared.connect(shared.spec)
    held = gate(fh.ones(2, device=W0))
    gate.wait_until_reached()
    session.manager.set_or_update_server_def(shared.spec, reset_context=True)
    with pytest.raises(WorkerLostError, match="was reset"):
        held.numpy()
    assert fh.ones(2, device=W0).numpy().tolist() == [1, 1]


@pytest.mark.final_losses
def test_a_local_only_context_leaves_every_worker(shared):
    observer = shared.connect()
    session = shared.connect()
    fh.set_default_device(W0)
    x = fh.ones(2)
    x.handle.wait()

    session.manager.initialize_local_only_context()
    assert session.devices() == []
    assert str(fh.ones(2).device).startswith("/job:localhost")
    with pytest.raises(WorkerLostError, match="was removed"):
        x.numpy()
    wait_until(lambda: observer.stats(W0).sessions == 1)

    session.manager.set_or_update_server_def(shared.spec)
    assert fh.ones(2, device=W0).numpy().tolist() == [1, 1]


def test_check_remote_alive_follows_the_process(rig):
    (worker,) = rig.start(1)
    is_alive = rig.connect(heartbeat_timeout=HOUR).manager.check_remote_alive
    assert is_alive(W0)
    with pytest.raises(InvalidArgumentError, match="no task matches"):
        is_alive(W1)
    worker.freeze()
    assert not is_alive(W0)
    worker.thaw()
    assert is_alive(W0)
    worker.kill()
    assert not is_alive(W0)


def test_cancel_drops_queued_work_and_keeps_what_exists(shared, gate):
    session = shared.connect()
    x, y = fh.asarray([1, 2], device=W0), fh.asarray([10, 20], device=W1)
    weight = fh.Variable(x)
    session.sync()
    running = gate(y)
    gate.wait_until_reached()
    with fh.device(W0):
        copied = running.to_device(W0)
        mixed = x + y  # all that follows on this worker waits behind it
        queued, uploaded = x + 1, fh.asarray([5])
        weight.assign_add(1)

    session.cancel()
    later = x + 2
    for tensor in (copied, queued, mixed):
        with pytest.raises(CancelledError):
            tensor.numpy()
    assert later.numpy().tolist() == [3, 4]
    assert uploaded.numpy().tolist() == [5]
    assert weight.read().numpy().tolist() == [1, 2]
    gate.open()
    assert running.numpy().tolist() == [10, 20]
    with fh.device(W0):
        assert (x + y).numpy().tolist() == [11, 22]
    session.sync()


def test_an_update_that_needs_a_cancelled_result_is_reported(shared, gate):
    session = shared.connect()
    running = gate(fh.ones(2, device=W0))
    gate.wait_until_reached()
    dropped, weight = running + 1, fh.Variable(running)
    session.cancel()
    gate.open()
    session.sync()
    weight.assign_add(dropped)
    with pytest.raises(CancelledError, match="An update was skipped"):
        session.sync()
    assert weight.numpy().tolist() == [1, 1]


def test_cancel_frees_a_thread_that_the_window_holds_back(shared, gate):
    session = shared.connect()
    x = fh.ones(1, device=W0)
    gate(fh.ones(1, device=W1)).to_device(W0) + 1  # all that follows on W0 waits behind this
    link = x.device._link

    def flood():
        while not cancelled:
            x + 1
        return (x + 1).numpy().tolist()

    cancelled = False
    flooding = meanwhile(flood)
    wait_until(lambda: link.batches._sent_words > 100_000 and not link.batches.has_room)
    session.cancel()
    cancelled = True
    assert flooding.result(20) == [2]


def test_a_write_that_the_window_holds_back_delays_no_write_to_another_tensor(shared, gate):
    shared.connect()
    stalled = gate(fh.zeros(1, device=W0))
    link = stalled.device._link

    def flood():
        while not is_over:
            stalled.__iadd__(1)

    is_over = False
    flooding = meanwhile(flood)
    try:
        wait_until(lambda: link.batches._sent_words > 100_000 and link.changes._waiters)
        for other in (fh.zeros(1), fh.zeros(1, device=W1)):
            assert meanwhile(other.__iadd__, 1).result(20).tolist() == [1]
    finally:
        is_over = True
        gate.open()
    flooding.result(30)


def test_closing_a_session_ends_the_waits_of_other_threads(shared, gate):
    with pytest.raises(ZeroDivisionError), shared.connect():
        held = gate(fh.asarray(large(), device=W0))
        waits = [meanwhile(x.numpy) for x in (held, held[0], held.to_device(W1))]
        gate.wait_until_reached()
        raise ZeroDivisionError
    for wait in waits:
        with pytest.raises(FailedPreconditionError, match="closed"):
            wait.result(20)


def test_closing_frees_a_session_whose_answer_is_still_on_its_way(shared, monkeypatch):
    observer, session = shared.connect(shared.spec), shared.connect()
    wait_until(lambda: observer.stats(W0).sessions == 1)
    receive, messages = Attachment._receive, Attachment._messages

    def late_answer(self, reply):
        wait_until(lambda: self.has_answered or self._is_dismissed)
        if self.has_answered:
            receive(self, reply)

    def late_goodbye(self, wake):
        for message in messages(self, wake):
            time.sleep(0.05 * self._is_dismissed)
            yield message

    monkeypatch.setattr("farhand._remote.connections._GOODBYE_SECONDS", HOUR)
    monkeypatch.setattr(Attachment, "_receive", late_answer)
    monkeypatch.setattr(Attachment, "_messages", late_goodbye)
    reaching = meanwhile(lambda: fh.ones(2, device=session.devices()[0]))
    wait_until(lambda: observer.stats(W0).sessions == 2)
    session.close()
    assert reaching.exception(20)
    wait_until(lambda: observer.stats(W0).sessions == 1)


def test_closing_a_session_ends_a_wait_for_a_worker_that_it_has_yet_to_reach(rig):
    (worker,) = rig.start(1, coordinator=True, relayed=True, heartbeat_timeout=HOUR)
    session = rig.connect()
    worker.relay.partition()
    reaching = meanwhile(lambda: fh.ones(2, device=W0))
    wait_until(lambda: worker.relay.connections)
    session.close()
    with pytest.raises(FailedPreconditionError, match="closed"):
        reaching.result(20)
