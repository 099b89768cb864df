"""Agents and coordinators that are killed, frozen, busy, cut off, interrupted or forked."""

import math
import random
import signal
import time

import pytest

from farhand_core import errors
from tests.coordination.harness import state_of, task, wait_until_blocked
from tests.faults.rig import GRACE, HOUR, SHORT
from tests.support import wait_until


@pytest.fixture
def impatient(harness):
    return harness.coordinator(heartbeat_timeout=SHORT)


@pytest.fixture
def patient(harness):
    return harness.coordinator(heartbeat_timeout=HOUR)


def test_a_killed_task_is_lost_and_fails_its_barrier(harness, impatient):
    agent, script = harness.agent(impatient, task(0)), harness.script(impatient, task(1))
    waiting = harness.background(agent.barrier, "b")
    wait_until_blocked(agent)
    script.kill()
    with pytest.raises(errors.WorkerLostError, match="task:1 died or stopped answering"):
        waiting.result()
    assert isinstance(agent.members()[task(1)].error, errors.WorkerLostError)


def test_a_frozen_task_is_lost_in_time_and_returns_as_itself(harness, impatient):
    script, observer = harness.script(impatient, task(0)), harness.agent(impatient)
    before = observer.members()
    script.freeze()
    wait_until(lambda: state_of(observer, task(0)) == "lost", timeout=SHORT + GRACE)
    script.thaw()
    wait_until(lambda: observer.members() == before)


def test_a_task_that_was_replaced_while_frozen_does_not_fight(harness, impatient):
    code = """
        try:
            agent.get("never")
        except AbortedError as error:
            print(error)
    """
    old, observer = harness.script(impatient, task(0), code), harness.agent(impatient)
    old.freeze()
    wait_until(lambda: state_of(observer, task(0)) == "lost")
    new = harness.agent(impatient, task(0), incarnation=2)
    old.thaw()
    assert "newer process" in old.hear()
    assert old.wait() == 0
    assert new.task_states()[task(0)].incarnation == 2


@pytest.mark.slow
def test_a_task_that_holds_the_gil_for_three_timeouts_stays(harness, impatient):
    observer, seen = harness.agent(impatient), []
    observer.watch(lambda members: seen.append(members[task(0)].state))
    code = f"""
        import ctypes
        ctypes.PyDLL(None).sleep({math.ceil(3 * SHORT)})  # PyDLL keeps the GIL.
        agent.put("awake", 1)
        input()
    """
    harness.script(impatient, task(0), code)
    assert observer.get("awake") == 1
    assert observer.task_states()[task(0)].alive
    assert seen == ["alive"]


def test_a_frozen_coordinator_blocks_no_close(harness, patient, monkeypatch):
    monkeypatch.undo()  # the goodbye takes its usual time
    agent = harness.agent(patient, task(0))
    patient.freeze()
    harness.background(agent.close).result(20)


def test_a_frozen_coordinator_blames_nobody(harness, impatient):
    stays, leaves = harness.agents(impatient, 2)
    seen = []
    stays.watch(lambda members: seen.append(members[task(0)].state))
    impatient.freeze()
    leaves._close(patience=0)
    wait_until(stays._link.outage)
    with pytest.raises(TimeoutError, match=f"may or may not.*{impatient.address}"):
        stays.put("k", 1, timeout=SHORT / 2)  # and noticing took the other half
    assert stays.members()[task(1)].alive
    impatient.thaw()
    wait_until(lambda: not stays.task_states()[task(1)].alive)
    assert set(seen) <= {"alive"}


@pytest.mark.parametrize("steps", [40, pytest.param(150, marks=pytest.mark.slow)])
def test_calls_take_effect_once_through_random_cuts(harness, coordinator, steps):
    relay = harness.relay(coordinator)
    agents = harness.agents(relay, 2)

    def run(agent):
        for step in range(steps):
            agent.put(f"{agent.task}/{step}", step)
            assert agent.increment("n") in (2 * step + 1, 2 * step + 2)
            agent.barrier("step")
            done.append(step)

    def has_ended():
        return any(each.done() for each in running)

    done = []
    running = [harness.background(run, agent) for agent in agents]
    chance = random.Random(0)
    while not has_ended():
        # Cuts by the clock alone would leave a slow machine no time to reconnect.
        wait_until(lambda before=len(done): len(done) > before or has_ended())  # noqa: B008
        time.sleep(chance.uniform(0, 0.005))
        relay.cut()
    for each in running:
        each.result()
    assert agents[0].get("n") == 2 * steps


def test_a_reply_that_died_with_the_coordinator_is_not_earned_twice(harness, tmp_path):
    coordinator = harness.coordinator(state_dir=str(tmp_path))
    relay = harness.relay(coordinator)
    unlucky, other = harness.agent(relay, task(0)), harness.agent(coordinator, task(1))
    relay.drops_replies = True
    calls = [
        harness.background(unlucky.increment, "n"),
        harness.background(unlucky.put, "k", "v"),
        harness.background(unlucky.barrier, "b"),
    ]
    other.barrier("b")
    assert (other.get("n"), other.get("k")) == (1, "v")
    coordinator.kill()
    relay.cut()
    relay.drops_replies = False
    coordinator.restart()
    assert [call.result() for call in calls] == [1, None, None]
    assert other.get("n") == 1


def test_a_coordinator_without_state_learns_the_members_again(harness):
    coordinator = harness.coordinator(heartbeat_timeout=SHORT)
    dead = harness.script(coordinator, task(2))
    first, second = harness.agents(coordinator, 2)
    second.report_error("kept")
    before, seen = first.task_states(), []
    first.watch(seen.append)
    coordinator.kill()
    dead.end()
    coordinator.restart()
    wait_until(lambda: seen)
    del before[task(2)]
    assert seen == [before]
    assert str(first.members()[task(1)].error) == "kept"


def test_ctrl_c_at_any_moment_leaves_the_agent_usable(harness, coordinator):
    code = """
        import random
        random.seed(0)

        calls = [
            lambda: agent.get("never", timeout=None),
            lambda: agent.barrier("b", timeout=None, tasks=["/job:w/task:0", "/job:w/task:1"]),
            lambda: agent.wait_for_all_tasks({"w": 2}, timeout=None),
            lambda: agent.increment("n"),
            lambda: agent.watch(print).stop(),
        ]
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for call in calls * 60:
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 1e-3))
                while True:
                    call()
            except KeyboardInterrupt:
                agent.task_states(timeout=20)
        try:
            print("waiting")
            calls[1]()
        except KeyboardInterrupt:
            print(agent.increment("after"))
        input()
    """
    script = harness.script(coordinator, task(0), code)
    assert script.hear() == "waiting"
    script.send_signal(signal.SIGINT)
    assert script.hear() == "1"
    with pytest.raises(TimeoutError, match="missing: /job:w/replica:0/task:0"):
        harness.agent(coordinator, task(1)).barrier("b", timeout=0.05)


@pytest.mark.parametrize("coordinator_is", ["running", "frozen"])
def test_ctrl_c_ends_every_wait(harness, patient, coordinator_is):
    code = """
        both = ["/job:w/task:0", "/job:w/task:1"]
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        input()
        for call in [
            lambda: agent.get("never"),
            lambda: agent.barrier("b", tasks=both),
            lambda: agent.wait_for_all_tasks(both),
            lambda: agent.shutdown(tasks=both),
        ]:
            try:
                due = time.monotonic() + 0.05
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                call()
            except KeyboardInterrupt:
                print(time.monotonic() - due)
    """
    script = harness.script(patient, task(0), code)
    if coordinator_is == "frozen":
        patient.freeze()
    script.tell()
    delays = [float(script.hear()) for _ in range(4)]
    assert max(delays) < GRACE, delays


def test_a_signal_handler_may_call_the_agent(harness, coordinator):
    code = """
        sums = []
        signal.signal(signal.SIGALRM, lambda *_: sums.append(agent.increment("n", timeout=20)))
        for step in range(200):
            signal.setitimer(signal.ITIMER_REAL, (step + 1) * 1e-6)
            sums.append(agent.increment("n"))
            while len(sums) < 2 * (step + 1):
                pass
        print(sorted(sums) == list(range(1, 401)))
    """
    assert harness.script(coordinator, task(0), code).hear() == "True"


def test_a_forked_child_gets_an_error_and_harms_nothing(harness, coordinator):
    code = """
        if os.fork() == 0:
            try:
                agent.put("from", "child")
            except FailedPreconditionError as error:
                print(error)
            agent.close()
            sys.exit()
        os.wait()
        agent.put("from", "parent")
        print(agent.task_states()[agent.task].state)
    """
    script = harness.script(coordinator, task(0), code)
    assert "can't be used after a fork" in script.hear()
    assert script.hear() == "alive"
    assert script.wait() == 0


@pytest.mark.parametrize("coordinator_is", ["running", "frozen", "dead"])
def test_a_script_that_never_closes_ends_silently(harness, patient, coordinator_is):
    code = """
        import threading

        def wait():
            try:
                agent.get("never")
            except FarhandError:
                pass

        agent.watch(len)
        agent.preemption()
        threading.Thread(target=wait, daemon=True).start()
        input()
    """
    script = harness.script(patient, task(0), code)
    if coordinator_is == "frozen":
        patient.freeze()
    elif coordinator_is == "dead":
        patient.kill()
    assert script.communicate("\n", timeout=30) == ("", "")
    assert script.returncode == 0
    if coordinator_is == "running":
        observer = harness.agent(patient)
        wait_until(lambda: state_of(observer, task(0)) == "left")
