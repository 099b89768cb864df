import signal

import pytest

from farhand_core import errors
from tests.coordination.harness import task
from tests.support import wait_until

TRAINING = """
with agent.preemption() as preemption:
    agent.wait_for_all_tasks({"w": 3})
    step = 0
    while not preemption.reached_sync_point(step):
        agent.barrier("stands for an all-reduce")
        agent.put("step", step, overwrite=True)
        step += 1
print(step)
agent.shutdown()
"""


def test_sigterm_on_one_task_stops_all_at_the_same_step(harness, coordinator):
    scripts = [harness.script(coordinator, task(index), TRAINING) for index in range(3)]
    observer = harness.agent(coordinator)
    wait_until(lambda: observer.get("step") >= 3)
    scripts[1].send_signal(signal.SIGTERM)
    steps = [int(script.hear()) for script in scripts]
    assert steps == [observer.get("step") + 1] * 3
    assert [(script.wait(), script.stderr.read()) for script in scripts] == [(0, "")] * 3
    assert [member.preempted for member in observer.task_states().values()] == [False, True, False]


def test_the_step_is_the_one_after_the_furthest_task(harness, coordinator):
    agents = harness.agents(coordinator, 3)
    behind, ahead, _ = (agent.preemption(signal=None) for agent in agents)
    assert not behind.reached_sync_point(3)
    assert not ahead.reached_sync_point(7)
    agents[2].close()
    finished = harness.agent(coordinator, task(3)).preemption(signal=None)
    finished.close()
    behind.notify()
    wait_until(lambda: behind.step == ahead.step == 8)
    assert [step for step in range(4, 20) if behind.reached_sync_point(step)] == [8]
    assert [step for step in range(14, 50, 7) if ahead.reached_sync_point(step)] == [14]

    # The next run is not stopped by this one's notice.
    for agent in agents:
        agent.close()
    again = harness.agent(coordinator, task(1)).preemption(signal=None)
    assert not any(again.reached_sync_point(step) for step in range(1000))


def test_a_failed_agreement_is_raised_and_names_the_task(harness, coordinator):
    preemption = harness.agents(coordinator, 2)[0].preemption(signal=None, timeout=1e-6)
    preemption.notify()
    with pytest.raises(TimeoutError, match=r"preemption timed out.*task:1"):
        wait_until(lambda: preemption.reached_sync_point(0))


def test_closing_gives_the_signal_back(harness, coordinator):
    before = signal.getsignal(signal.SIGUSR1)
    agent = harness.agent(coordinator, task(0))
    with pytest.raises(errors.FailedPreconditionError, match="main thread"):
        harness.background(agent.preemption).result()
    agent.preemption(signal=signal.SIGUSR1)
    assert signal.getsignal(signal.SIGUSR1) != before
    agent.close()
    assert signal.getsignal(signal.SIGUSR1) == before
