"""A client that is offline pauses, and what it has given up doesn't stay on a worker."""

import contextlib
import subprocess
import time
from types import SimpleNamespace

import numpy as np
import pytest

import farhand as fh
from farhand.errors import DeadlineExceededError, WorkerLostError
from farhand_coordination.calls import Caller, DefaultTimeout
from tests.chaos.network import Namespaces
from tests.faults.rig import GRACE, HOUR, SHORT, large, meanwhile, within
from tests.marks import slow
from tests.support import W0, W1, wait_until

CLIENT = "/job:client/task:0"


@contextlib.contextmanager
def offline(*relays):
    for relay in relays:
        relay.partition()
    try:
        yield
    finally:
        for relay in relays:
            relay.heal()


def wait_for_pause(caplog):
    wait_until(lambda: "seems to be offline" in caplog.text)


def test_a_task_that_is_offline_goes_on_where_it_was(rig, caplog):
    workers = rig.start(2, coordinator=True, relayed=True, heartbeat_timeout=SHORT)
    observer = rig.connect().manager.coordination_agent
    front = rig.relay(rig.coordinator.address)
    agent = rig.connect(front.address, task=CLIENT).manager.coordination_agent
    x = fh.asarray(large(), device=W0)

    with offline(front, *[worker.relay for worker in workers]):
        waits = [
            meanwhile((x + 1).numpy),
            meanwhile(x[:2].numpy),
            meanwhile(lambda: fh.asarray(large(), device=W0).numpy()),
            meanwhile(lambda: fh.ones(2, device=W1).numpy()),  # its first use
        ]
        # Noticing takes much of so short a timeout, and a real default is far longer.
        wait_until(lambda: agent._caller.link.outage() is not None)
        waits.append(meanwhile(lambda: agent.increment("count", timeout=DefaultTimeout(SHORT))))
        wait_for_pause(caplog)
        wait_until(lambda: not observer.members()[agent.task].alive)
        with pytest.raises(DeadlineExceededError):
            agent.try_get("count", timeout=SHORT)
        assert not [wait.result() for wait in waits if wait.done()]

    for wait, wanted in zip(waits, [large() + 1, [0, 1], large(), [1, 1], 1], strict=True):
        np.testing.assert_array_equal(wait.result(20), wanted)
    agent.barrier("back", timeout=20)
    wait_until(lambda: observer.members()[agent.task].alive)
    assert caplog.text.count("seems to be offline") == caplog.text.count("answers again") == 1


def test_a_call_has_time_for_its_answer_though_an_outage_ends_just_as_it_is_due():
    outages, reprieves = iter(["it is silent", None, None]), []

    def call(request, deadline, grace, reprieve):
        reprieves.extend(reprieve() for _ in range(3))

    caller = Caller(SimpleNamespace(outage=lambda: next(outages, None), call=call))
    caller.outage_allowance = lambda: HOUR
    with pytest.raises(DeadlineExceededError):
        caller.ask(None, DefaultTimeout(60), "it")
    assert [max(0, seconds) for seconds in reprieves] == [60, 60, 0]


@pytest.mark.final_losses
def test_the_wait_ends_with_the_lease(rig):
    (worker,) = rig.start(1, relayed=True)
    rig.connect(heartbeat_timeout=SHORT, keep_alive_secs=1.5)
    x = fh.ones(2, device=W0)
    began = time.monotonic()
    with offline(worker.relay), pytest.raises(WorkerLostError, match=r"lease of 1\.5 s"):
        x.numpy()
    assert time.monotonic() - began > 1.5


@pytest.mark.final_losses
@pytest.mark.slow
def test_a_worker_that_stays_silent_after_an_outage_is_lost(rig, caplog):
    first, second = rig.start(2, relayed=True)
    rig.connect(heartbeat_timeout=SHORT)
    x, y = fh.ones(2, device=W0), fh.ones(2, device=W1)
    with offline(first.relay):
        with offline(second.relay):
            wait_for_pause(caplog)
        with pytest.raises(WorkerLostError):
            x.numpy()
    assert y.tolist() == [1, 1]


@pytest.mark.slow
def test_closing_waits_out_an_outage_only_for_lasting_work(rig, caplog):
    (worker,) = rig.start(1, relayed=True)
    rig.connect({"worker": [worker.settings["listen"]]})
    total = fh.Variable(0, shared_name="total", device=W0)
    idle = rig.connect(heartbeat_timeout=SHORT)
    x = fh.ones(2, device=W0)
    busy = rig.connect(heartbeat_timeout=SHORT)
    same = fh.Variable(0, shared_name="total", device=W0)
    with offline(worker.relay):
        x += 1
        same.assign_add(1)
        closing = meanwhile(busy.close)
        idle.close()
        assert not closing.done()
    closing.result(20)
    assert int(total) == 1


@pytest.mark.final_losses
@pytest.mark.parametrize("who", ["the same session", slow("another")])
def test_what_was_given_up_on_a_worker_is_freed_once_it_answers(rig, who):
    victim, _ = rig.start(2, relayed=True, memory_limit="100MiB", spill_limit=0)
    rig.connect(heartbeat_timeout=SHORT)
    x = fh.ones(8_000_000, device=W0)
    x.handle.wait()
    victim.freeze()
    with within(SHORT + GRACE), pytest.raises(WorkerLostError):
        x.sum().item()
    victim.thaw()
    if who == "another":
        other = rig.connect()
        wait_until(lambda: other.stats(W0).live_bytes == 0)
    assert fh.ones(8_000_000, device=W0).sum().item() == 8_000_000


def test_a_client_that_is_killed_is_freed_long_before_its_lease_ends(shared):
    observer = shared.connect()
    client = shared.script("""
        connect()
        x = fh.ones(1 << 20, device=W0)
        x.handle.wait()
        while x.device._link.attachment._lifeline._socket is None:
            x.handle.wait()
        x.handle.wait()
        print(flush=True)
        input()
    """)
    client.stdout.readline()
    assert observer.stats(W0).live_bytes >= 8 << 20
    client.kill()
    wait_until(lambda: observer.stats(W0).live_bytes == 0)


OUTAGE_SECONDS = 120

LAPTOP = """
    import concurrent.futures
    session = connect(task="/job:client/task:0")
    agent = session.manager.coordination_agent
    x, big = fh.asarray([1, 2], device=W0), fh.arange(1 << 21, device=W1)
    total = fh.Variable(0, shared_name="total", device=W1)
    session.sync()
    print(flush=True)
    input()
    pool = concurrent.futures.ThreadPoolExecutor()
    waits = [pool.submit(agent.increment, "count"), pool.submit(lambda: big.numpy()[-1])]
    for _ in range(1000):
        total.assign_add(fh.sum(x))
    print(int(total), *[wait.result() for wait in waits])
    agent.barrier("back")
    print(agent.task_states()[agent.task].state)
"""


@pytest.mark.slow
@pytest.mark.timeout(OUTAGE_SECONDS + 120)
def test_a_client_that_is_cut_off_for_two_minutes_resumes_with_no_option_set(rig):
    def on_a_network_of_its_own():
        try:
            network = Namespaces()
        except (OSError, subprocess.CalledProcessError) as error:
            return pytest.skip(f"can't make network namespaces: {error}")
        laptop, anywhere = network.add_host(), {"listen": f"{network.hub}:0"}
        rig.start(0, coordinator=anywhere)
        for host in (network.add_host(), network.add_host()):
            with host.entered():
                rig.start(1, listen=f"{host.address}:0")
        with laptop.entered():
            client = rig.script(LAPTOP)
        client.stdout.readline()
        laptop.partition()
        print(file=client.stdin, flush=True)
        time.sleep(OUTAGE_SECONDS)
        assert client.poll() is None, client.communicate()
        laptop.heal()
        return *client.communicate(timeout=30), client.returncode

    output, log, status = meanwhile(on_a_network_of_its_own).result()
    assert (output, status) == (f"3000 1 {(1 << 21) - 1}\nalive\n", 0), log
    assert "seems to be offline" in log
