"""Processes that want the same name, and ranks that have yet to ask for theirs."""

import socket

import pytest

import farhand as fh
from farhand_coordination.agent import Agent
from farhand_coordination.claims import Claim
from farhand_coordination.members import Member
from farhand_core import errors
from farhand_core.names import TaskName
from farhand_core.net.addresses import Address
from farhand_core.net.transport import Dialer
from tests.commands import Background, run
from tests.coordination.harness import TOKEN, state_of, task, wait_until_blocked
from tests.faults.rig import SHORT
from tests.support import W0, W1, free_port, wait_until


@pytest.fixture
def join(harness):
    def join(target, number=0, address=None, **claim):
        member = Member(task(number), address=address)
        agent = Agent(target.address, Dialer(TOKEN), member=member, claim=Claim(**claim))
        harness.enter_context(agent)._start(30)
        return agent

    return join


def unserved():
    return Address("127.0.0.1", free_port())


@pytest.fixture
def served(monkeypatch):
    """The address of a frozen process."""
    monkeypatch.setattr("farhand_coordination.claims._ANSWER_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield Address(*listener.getsockname())


def cut_off(harness, relay, coordinator):
    observer = harness.agent(coordinator)
    relay.target = None
    relay.cut()
    return observer


def test_workers_that_start_together_get_a_number_each(harness, coordinator, join):
    join(coordinator, 1, unserved())
    joining = [
        harness.background(join, coordinator, 0, unserved(), any_number=True) for _ in range(4)
    ]
    assert sorted(each.result().task.task for each in joining) == [0, 2, 3, 4]


def test_a_worker_that_asks_for_a_live_ones_number_is_refused(coordinator, join, monkeypatch):
    monkeypatch.setattr("farhand_coordination.claims._MARGIN_SECONDS", 0)
    first = join(coordinator, 0, address := Address.parse(coordinator.address))  # which answers
    with pytest.raises(errors.AlreadyExistsError, match=f"already running, at {address}"):
        join(coordinator, 0, unserved())
    assert first.task_states()[task(0)].address == address


def test_a_worker_that_is_only_cut_off_keeps_its_number(harness, join, served):
    coordinator = harness.coordinator(heartbeat_timeout=SHORT)
    relay = harness.relay(coordinator)
    first = join(relay, 0, served)
    observer = cut_off(harness, relay, coordinator)
    assert join(coordinator, 0, unserved(), any_number=True).task == task(1)
    wait_until(lambda: state_of(observer, task(0)) == "lost")
    assert join(coordinator, 0, unserved(), any_number=True).task == task(2)
    relay.target = coordinator.address
    assert first.task_states()[task(0)].address == served


def test_a_worker_that_asks_for_a_frozen_ones_number_gets_it(coordinator, join, served):
    join(coordinator, 0, served)
    new = join(coordinator, 0, address := unserved())
    assert new.task_states()[task(0)].address == address


def test_a_second_worker_takes_a_free_number_and_a_restarted_one_its_own(tmp_path):
    with fh.LocalCluster(1, heartbeat_timeout=600) as cluster, Background(tmp_path) as start:
        command = ("worker", "--coordinator", cluster.address)
        with fh.connect(cluster):
            kept = fh.ones(2, device=W0)
            for flags in ((), (), ("--task", 1)):
                worker = start(*command, *flags, FARHAND_TOKEN=cluster.token)
                worker.wait_to_print("/job:worker/replica:0/task:1 is listening on")
                with fh.connect(cluster):
                    assert fh.ones(1, device=W1).tolist() == [1]
                worker.process.kill()
                worker.process.wait()
            assert kept.tolist() == [1, 1]
            assert cluster.add_worker() == "/job:worker/replica:0/task:2"


def test_a_barrier_waits_for_ranks_that_have_not_joined(harness, coordinator, join):
    first = join(coordinator, 0, ranks=2)
    for wait in (
        lambda: first.barrier("b", timeout=0.05),
        lambda: first.barrier("b", tasks="/job:w", timeout=0.05),
        lambda: first.wait_for_all_tasks(timeout=0.05),
    ):
        with pytest.raises(TimeoutError, match=f"missing: {task(1)}"):
            wait()
    first.barrier("alone", tasks=[task(0)])
    waiting = harness.background(first.barrier, "b")
    wait_until_blocked(first)
    join(coordinator, 1, ranks=2).barrier("b")
    waiting.result()


def test_launches_keep_their_ranks_together_and_their_barriers_apart(harness, coordinator, join):
    order = [("a", 0), ("b", 1), ("b", 0), ("a", 1)]
    a0, b1, b0, a1 = (join(coordinator, rank, ranks=2, launch=name) for name, rank in order)
    assert [agent.task.replica for agent in (a0, a1, b0, b1)] == [0, 0, 1, 1]
    waiting = {agent: harness.background(agent.barrier, "step") for agent in (a0, b0)}
    wait_until_blocked(a0, b0)
    a1.barrier("step")
    waiting[a0].result()
    b1.cancel_barrier("step")
    with pytest.raises(errors.CancelledError):
        waiting[b0].result()


def test_notebooks_that_inherit_one_rank_do_not_displace_each_other(coordinator, monkeypatch):
    slurm = {"JOB_ID": 7, "JOB_NODELIST": "n1", "STEP_ID": 0, "PROCID": 0, "STEP_NUM_TASKS": 1}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("FARHAND_COORDINATOR", coordinator.address)
    with fh.connect(token=TOKEN) as first, fh.connect(token=TOKEN) as second:
        for replica, session in enumerate((first, second)):
            agent = session.manager.coordination_agent
            assert agent.task == TaskName("client", replica, 0)
            agent.barrier("alone", timeout=20)
            assert session.manager.enable_collective_ops().size == 1


@pytest.mark.slow
def test_farhand_run_tells_its_ranks_of_each_other(tmp_path):
    (tmp_path / "rank.py").write_text(
        "import os, signal, farhand as fh\n"
        "if os.environ['FARHAND_RANK'] == '1': signal.pause()\n"
        "fh.connect().manager.coordination_agent.barrier('b', timeout=0.1)\n"
    )
    done = run("run", "~/rank.py", HOME=str(tmp_path))
    assert "still missing: /job:client/replica:0/task:1" in done.stderr
