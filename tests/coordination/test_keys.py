import numpy as np
import pytest

from farhand_coordination.limits import MAX_KEY_BYTES, MAX_LIST_BYTES, MAX_VALUE_BYTES
from farhand_core import errors
from tests.coordination.harness import wait_until_blocked


@pytest.fixture
def agent(harness, shared_coordinator):
    agent = harness.agent(shared_coordinator)
    agent.delete("big")
    for key in agent.list():
        agent.delete(key)
    return agent


@pytest.mark.parametrize("value", [b"\0\xff", b"", "", "naïve ✓", 0, -(2**63), 2**63 - 1])
def test_a_value_comes_back_as_it_was_put(agent, value):
    agent.put("k", value)
    for found in (agent.get("k"), agent.try_get("k"), agent.list()["k"]):
        assert (found, type(found)) == (value, type(value))


def test_numpy_integers_and_buffers_are_values(agent):
    agent.put("a", np.int32(3))
    agent.put("b", bytearray(b"x"))
    assert agent.increment("a", np.int64(2)) == 5
    assert agent.list() == {"a": 5, "b": b"x"}


def test_put_replaces_only_when_told_to(agent):
    agent.put("//a//b/", "first")
    with pytest.raises(errors.AlreadyExistsError, match=r"'a/b'.*overwrite=True"):
        agent.put("a/b", "second")
    assert agent.get("a/b") == "first"
    agent.put("a/b", "third", overwrite=True)
    assert agent.get("/a/b") == "third"


def test_get_waits_for_another_agent(harness, shared_coordinator, agent):
    assert agent.try_get("late") is None
    waiting = harness.background(agent.get, "late")
    wait_until_blocked(agent)
    harness.agent(shared_coordinator).increment("late", 4)
    assert waiting.result() == 4


def test_get_times_out_naming_the_key(agent):
    with pytest.raises(TimeoutError, match=r"get\('never'\) timed out after 0.05 s; nobody"):
        agent.get("never", timeout=0.05)
    agent.put("never", 1)
    assert agent.get("never") == 1


def test_list_and_delete_take_whole_subtrees_and_no_neighbours(agent):
    for key in ("run/b/c", "run", "run/a", "run.x", "run0", "run/é", "runner/a"):
        agent.put(key, key)
    assert list(agent.list("run/")) == ["run/a", "run/b/c", "run/é"]
    assert agent.list("none") == {}
    agent.delete("run")
    agent.delete("run")
    assert list(agent.list()) == ["run.x", "run0", "runner/a"]


def test_increments_from_many_threads_each_get_their_own_sum(harness, shared_coordinator, agent):
    def count(agent):
        return [agent.increment("n") for _ in range(50)]

    other = harness.agent(shared_coordinator)
    counting = [harness.background(count, each) for each in (agent, agent, other, other)]
    assert sorted(total for each in counting for total in each.result()) == [*range(1, 201)]


def test_a_refused_increment_changes_nothing(agent):
    agent.put("text", "1")
    agent.put("full", 2**63 - 1)
    with pytest.raises(errors.FailedPreconditionError, match="'text': it holds str"):
        agent.increment("text")
    with pytest.raises(OverflowError, match="'full' plus 1"):
        agent.increment("full")
    assert agent.list() == {"full": 2**63 - 1, "text": "1"}


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda a: a.put("", 1), ValueError, "not a key"),
        (lambda a: a.delete("//"), ValueError, "not a key"),
        (lambda a: a.get(3), TypeError, "a key is a string, not 3"),
        (lambda a: a.get("\ud800"), ValueError, "not valid Unicode"),
        (lambda a: a.put("k", "\ud800"), ValueError, "not valid Unicode"),
        (lambda a: a.put("k", 1.5), TypeError, "not float"),
        (lambda a: a.put("k", True), TypeError, "not bool"),
        (lambda a: a.put("k", 2**63), OverflowError, "64 bits"),
        (lambda a: a.increment("k", 0.5), TypeError, "an integer, not 0.5"),
        (lambda a: a.get("k", timeout=-1), ValueError, "timeout"),
        (lambda a: a.get("k", timeout=float("nan")), ValueError, "timeout"),
        (lambda a: a.put("k", 1, timeout=1e5), errors.LimitExceededError, "1800 s"),
        (lambda a: a.put("é" * MAX_KEY_BYTES, 1), errors.LimitExceededError, "limit is 1024"),
        (lambda a: a.put("k", bytes(MAX_VALUE_BYTES + 1)), errors.LimitExceededError, "1048576"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(agent, call, error, text):
    with pytest.raises(error, match=text) as raised:
        call(agent)
    assert isinstance(raised.value, errors.FarhandError)
    assert agent.list() == {}


def test_a_list_too_large_to_send_is_refused(agent):
    for index in range(MAX_LIST_BYTES // MAX_VALUE_BYTES):
        agent.put(f"big/{index}", bytes(MAX_VALUE_BYTES))
    with pytest.raises(errors.LimitExceededError, match="longer prefix"):
        agent.list("big")
    assert len(agent.get("big/0")) == MAX_VALUE_BYTES
