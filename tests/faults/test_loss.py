"""Workers that are killed, frozen, cut off, stopped or restarted."""

import contextlib
import os
import signal
import socket
import time

import grpc
import numpy as np
import pytest

import farhand as fh
from farhand._remote.probe import probe
from farhand.errors import UnavailableError, WorkerLostError
from farhand_core.net.addresses import Address
from farhand_core.net.transport import Dialer
from tests.faults.rig import GRACE, HOUR, SHORT, full_name, large, meanwhile, within
from tests.marks import slow
from tests.support import W0, W1, wait_until

pytestmark = pytest.mark.final_losses


@contextlib.contextmanager
def loses(task, silence=HOUR, match=None):
    """A loss that must take no silence is tested with a heartbeat timeout of an hour."""
    with within(silence + GRACE), pytest.raises(WorkerLostError, match=match) as caught:
        yield
    assert caught.value.task == full_name(task)
    assert full_name(task) in str(caught.value)


def flood(x):
    """Issues ops until the window holds this thread back, and for good after."""
    for _ in range(60_000):
        x = x + 1
    return x.numpy()


def test_a_kill_ends_every_kind_of_wait_and_spares_the_other_worker(rig, gate):
    victim, _ = rig.start(2, coordinator=True, heartbeat_timeout=HOUR)
    session = rig.connect()
    bystander = fh.asarray([1, 2], device=W1)
    held = gate(fh.asarray(large(), device=W0))
    copied = held.to_device(W1) + 1
    gate.wait_until_reached()
    waits = [
        meanwhile(held.numpy),
        meanwhile(held[0].numpy),
        meanwhile(copied.numpy),
        meanwhile(lambda: fh.nonzero(held)[0].shape),
        meanwhile(session.stats, W0),
        meanwhile(lambda: fh.asarray(large(), device=held.device)),
        meanwhile(flood, held[1]),
    ]
    link = held.device._link
    wait_until(lambda: link.batches._sent_words > 100_000 and not link.batches.has_room)

    victim.kill()
    for wait in waits:
        with loses(0):
            wait.result(60)
    assert (bystander * 2).numpy().tolist() == [2, 4]
    with loses(0):
        (held.to_device(W1) + 1).numpy()
    with loses(0):
        fh.ones(3, device=W0)


TRANSFERS = {
    "fetch": lambda x: x.numpy(),
    "upload": lambda x: fh.asarray(large(32), device=x.device),
    "copy": lambda x: x.to_device(W1)[0].numpy(),
}
FAULTS = {
    "killed": (lambda worker: worker.kill(), HOUR),
    "frozen": (lambda worker: worker.freeze(), SHORT),
    "partitioned": (lambda worker: worker.relay.partition(), SHORT),
}


@pytest.mark.parametrize("transfer", ["fetch", slow("upload"), "copy"])
@pytest.mark.parametrize("fault", ["killed", slow("frozen"), slow("partitioned")])
def test_a_worker_is_lost_in_the_middle_of_a_transfer(rig, fault, transfer):
    harm, silence = FAULTS[fault]
    victim, _ = rig.start(2, relayed=True, heartbeat_timeout=silence)
    rig.connect(heartbeat_timeout=silence)
    bystander, x = fh.asarray([1, 2], device=W1), fh.asarray(large(32), device=W0)
    harmed = []
    victim.relay.after(4 << 20, lambda: (harmed.append(time.monotonic()), harm(victim)))

    with loses(0):
        TRANSFERS[transfer](x)
    assert time.monotonic() - harmed[0] < silence + GRACE
    assert (bystander + 1).numpy().tolist() == [2, 3]


@pytest.mark.parametrize("transfer", [slow("fetch"), slow("upload"), "copy"])
@pytest.mark.parametrize("fault", ["killed", slow("frozen")])
def test_a_worker_is_lost_amid_transfers_over_the_bulk_lane(rig, fault, transfer):
    """A relay would keep them off the lane, so the fault strikes an unbroken run of them."""
    harm, silence = FAULTS[fault]
    victim, _ = rig.start(2, heartbeat_timeout=silence)
    rig.connect(heartbeat_timeout=silence)
    x, done = fh.asarray(large(32), device=W0), []

    def repeat():
        while True:
            done.append(TRANSFERS[transfer](x).shape)

    repeating = meanwhile(repeat)
    wait_until(lambda: len(done) > 1)
    with loses(0, silence):
        harm(victim)
        repeating.result(30)
    assert fh.ones(2, device=W1).numpy().tolist() == [1, 1]


@pytest.mark.slow
def test_the_source_of_a_copy_outlives_its_receiver(rig):
    source, receiver = rig.start(2, relayed=True)
    session = rig.connect()
    x = fh.asarray(large(32), device=W0)
    source.relay.after(4 << 20, receiver.kill)
    with loses(1):
        x.to_device(W1).numpy()
    np.testing.assert_array_equal(x.numpy(), large(32))
    del x
    wait_until(lambda: session.stats(W0).live_bytes == 0)


@pytest.mark.parametrize("timeout", [SHORT, slow(None)])
def test_a_frozen_worker_is_lost_for_good_and_serves_again_once_it_thaws(rig, timeout):
    settings = {"heartbeat_timeout": timeout} if timeout else {}
    victim, _ = rig.start(2, coordinator=True, **settings)
    session = rig.connect()
    x, bystander = fh.asarray(large(), device=W0), fh.asarray([1, 2], device=W1)
    x.to_device(W1).handle.wait()

    victim.freeze()
    with loses(0, timeout or 10):
        (x.to_device(W1) + 1).numpy()
    with loses(0, 0):
        x.numpy()
    assert bystander.numpy().tolist() == [1, 2]

    victim.thaw()
    assert fh.ones(2, device=W0).to_device(W1).numpy().tolist() == [1, 1]
    with loses(0):
        x.numpy()
    wait_until(lambda: session.stats(W0).live_bytes == 0)


@pytest.mark.slow
@pytest.mark.parametrize("transfer", TRANSFERS)
def test_the_default_timeout_bounds_a_transfer_with_a_frozen_worker(rig, transfer):
    victim, _ = rig.start(2)
    rig.connect()
    x = fh.asarray(large(32), device=W0)
    victim.freeze()
    with loses(0, 10):
        TRANSFERS[transfer](x)


def test_a_partitioned_worker_is_lost_but_a_short_outage_goes_unnoticed(rig):
    worker, _ = rig.start(2, relayed=True, heartbeat_timeout=SHORT)
    patient = rig.connect()
    kept = fh.asarray([1, 2], device=W0)
    session = rig.connect(heartbeat_timeout=SHORT)
    x = fh.asarray([1, 2], device=W0)

    worker.relay.partition()
    kept = kept + 1
    with loses(0, SHORT):
        x + 1
        session.sync()
    session.sync()  # one loss is one error

    worker.relay.heal()
    patient.sync()
    assert kept.numpy().tolist() == [2, 3]
    assert fh.ones(2, device=W0).numpy().tolist() == [1, 1]


def test_a_copy_between_workers_that_cannot_reach_each_other_fails_alone(rig):
    source, receiver = rig.start(2, coordinator=True, relayed=True)
    direct = {"worker": [worker.settings["listen"] for worker in (source, receiver)]}
    rig.connect(direct, heartbeat_timeout=SHORT)
    x, y = fh.asarray([1, 2], device=W0), fh.asarray([10, 20], device=W1)

    source.relay.partition()
    with fh.device(W1), loses(0, SHORT):
        (x + y).numpy()
    assert x.numpy().tolist() == [1, 2]

    source.relay.heal()
    with fh.device(W1):
        assert (x + y).numpy().tolist() == [11, 22]


def test_a_session_that_outstays_its_lease_is_told_so(rig):
    (worker,) = rig.start(1, relayed=True)
    observer = rig.connect({"worker": [worker.settings["listen"]]})
    rig.connect(keep_alive_secs=0.05)
    x = fh.asarray([1, 2], device=W0)
    worker.relay.target = None
    worker.relay.cut()
    wait_until(lambda: observer.stats(W0).sessions == 1)
    worker.relay.target = worker.settings["listen"]
    with loses(0, match="lease ran out"):
        x.numpy()
    assert fh.ones(2, device=W0).numpy().tolist() == [1, 1]


@pytest.mark.parametrize("coordinator", [True, slow(False)], ids=["coordinator", "spec"])
def test_old_handles_say_that_their_worker_restarted(rig, coordinator):
    victim, _ = rig.start(2, coordinator=coordinator, heartbeat_timeout=HOUR)
    rig.connect(heartbeat_timeout=HOUR)
    old, bystander = fh.asarray(large(), device=W0), fh.asarray([1, 2], device=W1)
    old.to_device(W1).handle.wait()
    fh.set_default_device(W0)
    with fh.device(W0):
        victim.restart()
        for read in (old, old[0], old.to_device(W1)):
            with loses(0, match="restarted"):
                read.numpy()
        new = bystander + 1
        with loses(0, match="restarted"):
            (new + old[:2]).numpy()
    assert new.to_device(W1).numpy().tolist() == [2, 3]
    assert fh.ones(2).device == old.device
    assert fh.ones(2, device=old.device).numpy().tolist() == [1, 1]


@pytest.mark.slow
def test_a_restart_that_no_refused_connection_gave_away(rig):
    (worker,) = rig.start(1, relayed=True)
    rig.connect(heartbeat_timeout=HOUR)
    old = fh.asarray([1, 2], device=W0)
    worker.restart()
    with loses(0, match="restarted"):
        old.numpy()
    assert fh.ones(2, device=W0).numpy().tolist() == [1, 1]


def test_a_worker_that_is_stopped_in_an_op_says_so_and_exits(rig, gate):
    (worker,) = rig.start(1)
    rig.connect(heartbeat_timeout=HOUR)
    held = gate(fh.ones(2, device=W0))
    gate.wait_until_reached()
    os.kill(worker.daemon.pid, signal.SIGTERM)
    with loses(0, match="was shut down"):
        held.numpy()
    wait_until(lambda: not worker.daemon.is_running)


def test_a_kernel_that_exits_ends_only_its_own_session(shared):
    shared.connect()
    bystander = fh.ones(2, device=W0)
    shared.connect(heartbeat_timeout=HOUR)
    with loses(0):
        fh.apply_op("quit", fh.ones(2, device=W0)).numpy()
    assert bystander.numpy().tolist() == fh.ones(2, device=W0).numpy().tolist()


@pytest.mark.parametrize("kind", ["spec", "coordinator"])
@pytest.mark.parametrize("state", ["refusing", "silent"])
def test_an_unreachable_address_fails_in_time_and_is_named(rig, kind, state):
    unheard = rig.relay()
    if state == "silent":
        unheard.partition()
    else:
        unheard.close()
    target = {"worker": [unheard.address]} if kind == "spec" else unheard.address
    with within(0.3 + GRACE), pytest.raises(UnavailableError, match=unheard.address):
        fh.connect(target, timeout=0.3)


def test_a_name_that_cannot_be_looked_up_is_not_taken_for_a_busy_worker(monkeypatch):
    monkeypatch.setattr("farhand._remote.probe._PROBE_SECONDS", 2 * SHORT)  # half is for the name
    with socket.socket(type=socket.SOCK_DGRAM) as silent:
        silent.bind(("127.0.0.1", 0))
        name_server, dial = f"dns://127.0.0.1:{silent.getsockname()[1]}/", grpc.insecure_channel
        monkeypatch.setattr(
            grpc,
            "insecure_channel",
            lambda target, options: dial(target.replace("dns:///", name_server), options),
        )
        with pytest.raises(UnavailableError, match=r"node\.test:7471: looking up its name timed"):
            probe(Address("node.test", 7471), Dialer())
