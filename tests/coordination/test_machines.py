"""The coordinator's decisions as scripts, for cases that real processes reach only slowly."""

import pytest

from farhand_coordination.link import retry_pause
from farhand_coordination.machines import coordinator, keys, pacing, roster
from farhand_coordination.machines.instructions import Save, Send
from farhand_protos.v1 import coordination_pb2 as pb
from tests.coordination.simulation import apply


class Script:
    """Drives a coordinator whose heartbeat timeout is 10. An agent's stream has its number."""

    def __init__(self, records=(), first_version=0):
        self.now = 0
        self.records = dict(records)
        self.sent = []
        self._numbers = iter(range(1, 10**6))
        self._machine = coordinator.Coordinator(
            self.records,
            0,
            heartbeat_timeout=10,
            first_version=first_version,
            calendar=lambda: self.now,
        )

    def hello(self, agent, task=None, joined=0, address="", state=0):
        member = {"task": f"/job:w/task:{agent if task is None else task}", "incarnation": agent}
        hello = {"agent": agent, "member": member | {"address": address}, "joined": joined}
        return self.send(agent, hello=hello | {"state": state})[0]

    def events(self):
        events = self._machine.survey(self.now).events
        return [(int(x.task[-1]), x.Kind.Name(x.kind), x.time, x.count) for x in events]

    def call(self, agent, **fields):
        """Returns the result's error message, "" for success, or `None` if the call waits."""
        number = next(self._numbers)
        messages = self.send(agent, call={"number": number, **fields})
        replies = [each.reply for each in messages if each.reply.number == number]
        return replies[0].result.error.message if replies else None

    def send(self, agent, **fields):
        instructions = self._machine.receive(agent, pb.AgentMessage(**fields), self.now)
        return [each.message for each in self._follow(instructions) if each.stream == agent]

    def disconnect(self, agent):
        self._follow(self._machine.disconnect(agent, self.now))

    def tick(self, now):
        self.now = now
        return [each.message for each in self._follow(self._machine.tick(now))]

    def state(self, task):
        record = self.records[f"members/job:w/replica:0/task:{task}"]
        return pb.Member.State.Name(pb.StoredMember.FromString(record).member.state)

    def _follow(self, instructions):
        for each in instructions:
            if isinstance(each, Save):
                apply(each, self.records)
        sends = [each for each in instructions if isinstance(each, Send)]
        self.sent += sends
        return sends


def test_only_a_task_without_a_stream_is_ever_lost():
    script = Script()
    for agent in (1, 2, 3):
        script.hello(agent)
    script.tick(1000)
    script.disconnect(2)
    script.disconnect(3)
    script.tick(1004.9)
    script.hello(3)
    assert script.state(2) == "ALIVE"
    script.tick(1005)
    assert [script.state(task) for task in (1, 2, 3)] == ["ALIVE", "LOST", "ALIVE"]


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
def test_the_later_incarnation_wins_even_when_state_was_lost(order):
    before = Script()
    joined = {agent: before.hello(agent, task=0).welcome.joined for agent in (1, 2)}
    after = Script(first_version=1000)
    for agent in order:
        after.hello(agent, task=0, joined=joined[agent])
    assert [each.stream for each in after.sent if each.message.HasField("refusal")] == [1]


def test_after_state_was_lost_a_barrier_waits_for_the_tasks_yet_to_return():
    script = Script(first_version=1000)
    script.hello(1, joined=1)
    assert script.call(1, arrive={"name": "b"}) is None
    script.hello(2, joined=2)
    assert not any(each.HasField("reply") for each in script.tick(10))
    assert script.call(2, arrive={"name": "b"}) == ""


def test_a_barrier_waits_for_a_task_that_was_lost_in_an_earlier_run_only():
    script = Script()
    script.hello(1)
    script.hello(2)
    script.disconnect(2)
    script.tick(20)
    script.hello(3)
    lost = "/job:w/task:2"
    assert "task:2 died" in script.call(1, arrive={"name": "a", "tasks": ["/job:w/task:1", lost]})
    assert script.call(3, arrive={"name": "b", "tasks": ["/job:w/task:3", lost]}) is None


def test_a_thousand_joins_take_a_few_messages_each_and_a_departure_is_told_soon():
    script = Script()
    for agent in range(1, 1001):
        script.tick(agent / 1000)
        script.hello(agent)
    assert len(script.sent) < 3000

    script.sent.clear()
    script.send(1, leave={})
    script.tick(2)
    assert len(script.sent) == 999


def test_what_befalls_a_task_is_kept_with_its_time():
    script = Script()
    for agent in (1, 2, 3, 4):
        script.hello(agent, address="a:1" if agent == 2 else "")
    script.disconnect(1)
    script.tick(5)
    script.send(2, leave={})
    script.send(4, leave={})  # a script that is done
    script.tick(7)
    script.hello(1)
    script.hello(12, task=2, address="a:1")
    script.hello(13, task=3)
    script.tick(8)
    script.hello(23, task=3)
    expected = [(1, "LOST", 5, 1), (1, "RETURNED", 7, 1), (2, "LEFT", 5, 1), (2, "RESTARTED", 7, 1)]
    assert script.events() == Script(script.records).events() == [*expected, (3, "REPLACED", 8, 2)]


def restarted_with(count):
    before = Script(first_version=1)
    for agent in range(1, count + 1):
        before.hello(agent)
    return Script(before.records)


def test_nobody_is_lost_while_a_crowd_is_still_returning():
    script = restarted_with(200)
    for agent in range(1, 200):
        script.tick(agent / 3)
        script.hello(agent, state=1)
    assert script.events() == []
    script.tick(77)
    assert script.events() == [(0, "LOST", 77, 1)]


def test_agents_that_keep_reconnecting_do_not_hide_a_death():
    script = restarted_with(30)
    for now in range(3, 14):
        script.now = now
        assert script.state(30) == "ALIVE"
        for agent in range(1, 30):
            script.disconnect(agent)
            script.hello(agent, state=1)
        script.tick(now)
    assert script.state(30) == "LOST"


def test_a_trickle_of_returns_is_no_crowd():
    crowd = pacing.Crowd(10)
    for agent in range(100):
        crowd.note_return(agent, 5 * agent)
        assert not crowd.is_returning(5 * agent)


def test_one_return_after_a_crowd_has_settled_is_no_crowd():
    crowd = pacing.Crowd(10)
    for agent in range(pacing.CROWD):
        crowd.note_return(agent, 0)
    assert [crowd.is_returning(now) for now in (9, 10)] == [True, False]
    crowd.note_return(0, 11)
    assert not crowd.is_returning(11)


def test_lasting_churn_is_told_ever_less_often():
    broadcasts = pacing.Broadcasts()
    times = [*range(40), 100, 101, 102]
    told = [now for now in times if broadcasts.take_turn(now, 1000, is_pressing=True)]
    assert told == [0, 2, 6, 14, 22, 30, 38, 100, 102]


@pytest.mark.parametrize("members", [0, 2, 1000, 8192])
def test_agents_knock_less_as_an_outage_lasts_and_are_still_in_time(members):
    assert retry_pause(0, 0, members, 10) <= 10 / 4
    assert retry_pause(5000, 60, members, 10) == (5 if members >= 1000 else 2.5)
    assert retry_pause(8, 3, members, 10) == (5 if members >= 1000 else 0.5)


def test_receipts_do_not_pile_up_behind_a_call_that_waits():
    script = Script()
    script.hello(1)
    script.call(1, get={"key": "never", "wait": True})
    for _ in range(100):
        script.call(1, increment={"key": "n", "amount": 1}, unanswered=[1])
    assert sum(key.startswith("receipts/") for key in script.records) == 1
    script.send(1, leave={})
    assert not any(key.startswith("receipts/") for key in script.records)


def test_a_full_store_refuses_more_until_there_is_room(monkeypatch):
    monkeypatch.setattr(keys, "MAX_KEYS", 2)
    monkeypatch.setattr(keys, "MAX_STORE_BYTES", 100)

    def put(key, size):
        return script.call(1, put={"key": key, "value": {"data": bytes(size)}, "overwrite": True})

    script = Script()
    script.hello(1)
    assert (put("a", 60), put("a", 60)) == ("", "")
    script.send(1, leave={})
    script = Script(script.records)
    script.hello(1)
    assert "limit of 100 bytes" in put("b", 60)
    assert put("b", 1) == ""
    assert "limit of 2 keys" in put("c", 1)
    script.call(1, delete={"key": "a"})
    assert put("c", 60) == ""


def test_a_full_cluster_forgets_ended_tasks_and_otherwise_refuses(monkeypatch):
    monkeypatch.setattr(roster, "MAX_MEMBERS", 2)
    script = Script()
    script.hello(1)
    script.hello(2)
    script.call(1, report_error={"message": "failed, but still attached"})
    assert "limit of 2 tasks" in script.hello(3).refusal.error.message
    script.disconnect(1)
    assert len(script.hello(3).welcome.members.members) == 2
    assert sum(key.startswith("members/") for key in script.records) == 2


def test_an_agent_can_block_only_so_many_calls(monkeypatch):
    monkeypatch.setattr(coordinator, "MAX_WAITING_CALLS", 1)
    script = Script()
    script.hello(1)
    get = {"key": "k", "wait": True}
    assert script.call(1, get=get) is None
    assert "at most 1 calls" in script.call(1, get=get)
    script.send(1, abandon=1)
    assert script.call(1, get=get) is None
