import dataclasses
import threading

import pytest

from farhand_coordination.agent import Agent
from farhand_coordination.members import Member, TaskState
from farhand_core import errors
from farhand_core.cluster.spec import ClusterSpec
from farhand_core.net.addresses import Address
from farhand_core.net.transport import Dialer
from tests.coordination.harness import TOKEN, state_of, task, wait_until_blocked
from tests.support import free_port, wait_until


def test_a_member_is_seen_as_it_registered_until_it_leaves(harness):
    coordinator = harness.coordinator(heartbeat_timeout=7)
    observer, seen = harness.agent(coordinator), []
    observer.watch(seen.append)
    member = Member(task(0), 5, Address("::1", 1), Address("outside", 2), ("CPU:0", "GPU:0"))
    with Agent(coordinator.address, Dialer(TOKEN), member=member) as agent:
        agent._start()
        assert agent.heartbeat_timeout == 7
        assert agent.members() == observer.task_states() == {task(0): member}
    wait_until(lambda: len(seen) == 2)
    left = dataclasses.replace(member, state=TaskState.LEFT)
    assert seen == [{task(0): member}, {task(0): left}]


def test_task_states_takes_partial_names(harness, coordinator):
    agent = harness.agents(coordinator, 2)[0]
    harness.agent(coordinator, task(1, "ps"))
    assert list(agent.task_states("/job:w")) == [task(0), task(1)]
    assert list(agent.task_states(["/task:1"])) == [task(1, "ps"), task(1)]
    assert list(agent.task_states("/job:ps/task:1/cpu:0")) == [task(1, "ps")]
    with pytest.raises(ValueError, match="'worker' is not a device name"):
        agent.task_states("worker")


def test_callbacks_may_raise_or_call_the_agent_and_can_be_stopped(harness, coordinator, caplog):
    observer, stopped = harness.agent(coordinator), []
    observer.watch(lambda members: 1 / 0)
    observer.watch(stopped.append).stop()
    observer.watch(lambda members: observer.put(f"saw/{len(members)}", 1))
    for count in (1, 2):
        agent = harness.agent(coordinator, task(count))
        assert agent.get(f"saw/{count}") == 1
    assert stopped == []
    assert "ZeroDivisionError" in caplog.text


def test_a_new_incarnation_replaces_the_old_which_stops(harness, coordinator):
    superseded = threading.Event()
    old = harness.agent(coordinator, task(0), incarnation=1, on_superseded=superseded.set)
    waiting = harness.background(old.get, "never")
    wait_until_blocked(old)
    new = harness.agent(coordinator, task(0), incarnation=2, address=Address("elsewhere", 9))
    assert superseded.wait(20)
    for call in (waiting.result, old.task_states):
        with pytest.raises(errors.AbortedError, match="newer process has registered as /job:w"):
            call()
    old.close()
    assert new.task_states() == {task(0): Member(task(0), 2, Address("elsewhere", 9))}


def test_a_reported_error_reaches_the_others_and_the_first_is_kept(harness, coordinator):
    first, second = harness.agents(coordinator, 2)
    first.report_error(errors.OutOfMemoryError("no room"))
    first.report_error("something later")
    first.close()
    member = second.task_states()[task(0)]
    assert (member.state, member.alive) == (TaskState.FAILED, False)
    assert isinstance(member.error, MemoryError)
    assert (str(member.error), member.error.task) == ("no room", str(task(0)))

    second.report_error(KeyError("é" * 10_000))
    assert str(second.members()[task(1)].error).startswith("KeyError: 'éé")
    assert harness.agent(coordinator, task(0)).members()[task(0)].alive


def test_wait_for_all_tasks_returns_when_the_last_has_joined(harness, coordinator):
    observer = harness.agent(coordinator)
    harness.agent(coordinator, task(0))
    with pytest.raises(
        TimeoutError, match=r"missing: /job:w/replica:0/task:1, any task of /job:ps"
    ):
        observer.wait_for_all_tasks(["/job:w/task:0", "/job:w/task:1", "/job:ps"], timeout=1e-6)
    spec = ClusterSpec({"w": ["a:1", "b:1"]})
    waits = [harness.background(observer.wait_for_all_tasks, each) for each in ({"w": 2}, spec)]
    harness.agent(coordinator, task(1))
    assert [list(each.result()) for each in waits] == [[task(0), task(1)]] * 2
    assert list(observer.wait_for_all_tasks()) == [task(0), task(1)]


def test_wait_for_all_tasks_defaults_to_the_coordinators_spec(harness, tmp_path):
    (tmp_path / "spec.json").write_text('{"w": ["a:1", "b:1"]}')
    agent = harness.agent(harness.coordinator(cluster_spec=str(tmp_path / "spec.json")), task(0))
    with pytest.raises(TimeoutError, match=r"missing: /job:w/replica:0/task:1$"):
        agent.wait_for_all_tasks(timeout=1e-6)
    with pytest.raises(TimeoutError, match=r"missing: /job:w/replica:0/task:1$"):
        agent.barrier("start", timeout=0.05)


def test_wait_for_all_tasks_ends_on_a_reported_error(harness, coordinator):
    first, second = harness.agents(coordinator, 2)
    waiting = harness.background(first.wait_for_all_tasks, {"w": 3})
    wait_until(lambda: first._roll_call._sleepers)
    second.report_error("no data")
    with pytest.raises(errors.AbortedError, match="task:1 reported an error: no data"):
        waiting.result()


def test_close_ends_every_wait(harness, coordinator):
    agent = harness.agent(coordinator, task(0))
    joining = harness.background(agent.wait_for_all_tasks, {"w": 2}, timeout=None)
    wait_until(lambda: agent._roll_call._sleepers)
    getting = harness.background(agent.get, "never", timeout=None)
    wait_until_blocked(agent)
    agent.close()
    for waiting in (joining, getting):
        with pytest.raises(errors.CancelledError, match="closed"):
            waiting.result()
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        agent.put("k", 1)


def test_an_unreachable_address_is_named(harness):
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    with pytest.raises(errors.UnavailableError, match=".*".join(addresses)):
        harness.agent(",".join(addresses), timeout=0.3)


def test_start_without_a_timeout_waits_for_a_coordinator_or_for_close(harness):
    address = f"127.0.0.1:{free_port()}"
    closed, patient = (
        harness.enter_context(Agent(address, Dialer(TOKEN), member=Member(task(index))))
        for index in range(2)
    )
    starts = [harness.background(agent._start, None) for agent in (closed, patient)]
    wait_until(lambda: "refused" in closed._link.outage())
    closed.close()
    with pytest.raises(errors.CancelledError):
        starts[0].result()
    harness.coordinator(listen=address)
    starts[1].result()
    assert state_of(patient, task(1)) == "alive"


def test_a_registration_that_makes_no_sense_is_refused(harness, coordinator):
    with pytest.raises(ValueError, match="'localhost' stands for"):
        harness.agent(coordinator, task(0, "localhost"))
    with pytest.raises(errors.LimitExceededError, match="limit is 4096"):
        harness.agent(coordinator, task(0), devices=("CPU:0",) * 1000)
    assert harness.agent(coordinator).members() == {}


def test_a_script_cannot_take_the_name_of_a_running_worker(harness, shared_coordinator):
    name = task(0, "served")
    worker = harness.agent(shared_coordinator, name, address=Address("a", 1))
    with pytest.raises(errors.InvalidArgumentError, match="is a running worker"):
        harness.agent(shared_coordinator, name)
    assert worker.task_states()[name].address == Address("a", 1)
    worker.close()
    assert harness.agent(shared_coordinator, name).task_states()[name].address is None


def test_members_can_be_looked_up_by_name(harness, shared_coordinator):
    agent = harness.agent(shared_coordinator, task(3, "named"))
    for found in (
        agent.members(),
        agent.task_states(),
        agent.alive_tasks("/job:named"),
        agent.wait_for_all_tasks("/job:named"),
    ):
        assert found["/job:named/task:3"].task == agent.task
        assert "/job:named/replica:0/task:3" in found
        assert found.get("/job:named/task:4") is None
