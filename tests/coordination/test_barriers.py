import pytest

from farhand_core import errors
from farhand_core.net.addresses import Address
from tests.coordination.harness import state_of, task, wait_until_blocked
from tests.support import wait_until

W0, W1, W2 = (f"/job:w/task:{index}" for index in range(3))


@pytest.fixture
def trio(harness, shared_coordinator):
    return harness.agents(shared_coordinator, 3)


@pytest.fixture
def waiting(harness):
    """Starts the same call on each agent, and returns once the coordinator has them all."""

    def start(agents, method, *arguments, **options):
        calls = [harness.background(getattr(a, method), *arguments, **options) for a in agents]
        wait_until_blocked(*agents)
        return calls

    return start


def assert_all_raise(calls, error, text):
    for call in calls:
        with pytest.raises(error, match=text):
            call.result()


def test_a_barrier_keeps_tasks_in_step_round_after_round(harness, trio):
    def run(agent):
        for step in range(20):
            agent.increment(f"arrived/{step}")
            agent.barrier("step")
            assert agent.get(f"arrived/{step}") == 3

    for each in [harness.background(run, agent) for agent in trio]:
        each.result()


def test_a_timeout_fails_all_waiters_names_the_missing_and_frees_the_name(trio, waiting):
    patient = waiting(trio[:1], "barrier", "b")
    with pytest.raises(
        TimeoutError, match=r"'b' timed out with 2 of 3.*: /job:w/replica:0/task:2$"
    ):
        trio[1].barrier("b", timeout=0.05)
    assert_all_raise(patient, errors.DeadlineExceededError, "task:2")

    again = waiting(trio[:2], "barrier", "b")
    trio[2].barrier("b")
    assert [each.result() for each in again] == [None, None]


def test_a_named_task_is_waited_for_before_it_has_registered(harness, shared_coordinator, waiting):
    names = [W0, "/job:late/task:0"]
    [early] = waiting([harness.agent(shared_coordinator, task(0))], "barrier", "b", tasks=names)
    harness.agent(shared_coordinator, task(0, "late")).barrier("b", tasks=names[::-1])
    early.result()


def test_the_default_is_scripts_and_the_callers_job_but_not_other_daemons(
    harness, shared_coordinator, waiting
):
    harness.agent(shared_coordinator, task(0, "daemon"), address=Address("host", 1))
    chief = harness.agent(shared_coordinator, task(0, "chief"))
    worker = harness.agent(shared_coordinator, task(0))
    [first] = waiting([chief], "barrier", "b")
    worker.barrier("b")
    first.result()


def test_the_same_tasks_may_be_spelled_differently_but_others_fail_all(trio, waiting):
    calls = waiting(trio[:2], "barrier", "b", tasks="/job:w")
    trio[2].barrier("b", tasks=[W0, W1, task(2)])
    assert [each.result() for each in calls] == [None, None]

    calls = waiting(trio[:1], "barrier", "b")
    with pytest.raises(ValueError, match="disagree"):
        trio[1].barrier("b", tasks=[W0, W1])
    assert_all_raise(calls, ValueError, "differ over /job:w/replica:0/task:2")


def test_one_callers_mistake_leaves_the_waiters_alone(harness, shared_coordinator, trio, waiting):
    [first] = waiting(trio[:1], "barrier", "b", tasks=[W0, W1])
    with pytest.raises(ValueError, match=r"task:2 can't wait at the barrier 'b': it is not among"):
        trio[2].barrier("b", tasks=[W0, W1])
    with pytest.raises(errors.FailedPreconditionError, match="already waits"):
        trio[0].barrier("b", tasks=[W0, W1])
    with pytest.raises(errors.FailedPreconditionError, match="task='/job:client/task:0'"):
        harness.agent(shared_coordinator).barrier("b")
    with pytest.raises(ValueError, match="/job:typo, which has no tasks"):
        trio[1].barrier("b", tasks=[W1, "/job:typo"])
    trio[1].barrier("b", tasks=[W0, W1])
    first.result()


def test_cancelling_reaches_waiters_and_latecomers_once(trio, waiting):
    with pytest.raises(errors.FailedPreconditionError, match="nobody waits"):
        trio[1].cancel_barrier("b")
    calls = waiting(trio[:2], "barrier", "b")
    trio[2].cancel_barrier("b")
    assert_all_raise(calls, errors.CancelledError, "'b' was cancelled")

    again = waiting(trio[:2], "barrier", "b")
    with pytest.raises(errors.CancelledError):
        trio[2].barrier("b")
    trio[2].barrier("b")
    assert [each.result() for each in again] == [None, None]


@pytest.mark.parametrize(
    ("ending", "error", "text"),
    [
        ("leave", errors.WorkerLostError, "task:2 left the cluster"),
        ("restart", errors.WorkerLostError, "task:2 restarted"),
        ("report", errors.AbortedError, "task:2 reported an error: bad batch"),
    ],
)
def test_a_task_that_ends_fails_the_barrier(
    harness, shared_coordinator, trio, waiting, ending, error, text
):
    calls = waiting(trio[:2], "barrier", "b")
    if ending == "leave":
        trio[2].close()
    elif ending == "restart":
        harness.agent(shared_coordinator, task(2))
    else:
        trio[2].report_error("bad batch")
    assert_all_raise(calls, error, text)
    assert calls[0].exception().task == str(task(2))


def test_survivors_agree_on_who_is_left_and_go_on(trio, waiting):
    asking = waiting(trio[:2], "alive_tasks")
    trio[2].report_error("bad batch")
    survivors = asking[0].result()
    assert survivors == asking[1].result() == trio[0].task_states([W0, W1])

    with pytest.raises(errors.AbortedError, match="bad batch"):
        trio[0].barrier("b")
    [first] = waiting(trio[:1], "barrier", "b", tasks=survivors)
    trio[1].barrier("b", tasks=survivors)
    first.result()


def test_alive_tasks_times_out_and_answers_outsiders_at_once(harness, shared_coordinator, trio):
    with pytest.raises(TimeoutError, match=r"alive_tasks timed out.*task:1, .*task:2"):
        trio[0].alive_tasks(timeout=0.05)
    assert list(trio[0].alive_tasks([W1, "/job:w/task:9"])) == [task(1)]
    assert list(harness.agent(shared_coordinator).alive_tasks()) == [task(0), task(1), task(2)]


def test_shutdown_waits_for_all_and_closes(harness, shared_coordinator, trio, waiting):
    calls = waiting(trio[:2], "shutdown")
    assert all(member.alive for member in trio[2].task_states("/job:w").values())
    trio[2].shutdown()
    assert [each.result() for each in calls] == [None, None]
    observer = harness.agent(shared_coordinator)
    wait_until(lambda: all(state_of(observer, task(index)) == "left" for index in range(3)))


def test_a_failed_shutdown_closes_all_the_same(trio):
    with pytest.raises(TimeoutError, match=r"the shutdown barrier timed out.*task:1"):
        trio[0].shutdown(timeout=0.05)
    wait_until(lambda: state_of(trio[1], task(0)) == "left")
