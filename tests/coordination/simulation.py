"""A cluster in one thread: the coordinator's state machine, model agents, and a hostile world.

The seed decides everything: who calls what, which message moves next, which streams break, how
much of the coordinator's backlog reaches the store, and when it crashes.
"""

import itertools
import random
from collections import Counter, deque
from dataclasses import dataclass, field

from farhand_coordination.machines.coordinator import Coordinator, Refusal
from farhand_coordination.machines.instructions import Log, Save, Send, Write, section
from farhand_coordination.members import MemberView
from farhand_protos.v1 import coordination_pb2 as pb

HEARTBEAT_TIMEOUT = 10.0
TASKS = [f"/job:w/replica:0/task:{index}" for index in range(3)]

Call = pb.AgentCall


def apply(save, records):
    for change in save.changes:
        if isinstance(change, Write):
            records[change.key] = change.record
        else:
            for key in [key for key in records if change.start <= key < change.end]:
                del records[key]


@dataclass
class Stream:
    """Two ordered pipes. `None` in a pipe is its reader noticing that the stream has ended."""

    number: int
    agent: "ModelAgent"
    up: deque = field(default_factory=deque)
    down: deque = field(default_factory=deque)
    broken: bool = False


@dataclass(eq=False)
class ModelAgent:
    id: int
    task: str | None
    joined: int = 0
    running: bool = True
    stream: Stream | None = None
    attached: bool = False
    last_number: int = 0
    calls: dict = field(default_factory=dict)
    view: MemberView = field(default_factory=MemberView)

    def send(self, **fields):
        if self.attached and not self.stream.broken:
            self.stream.up.append(pb.AgentMessage(**fields))


class Simulation:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.ids = itertools.count(1)
        self.now = 0.0
        self.records = {}
        self.streams = {}
        self.agents = [ModelAgent(next(self.ids), task) for task in [*TASKS, None]]
        self.requests = {}
        self.stored_results = {}
        self.sums = []
        self.seen = Counter()
        self.start_coordinator()

    def run(self, steps):
        weights = {
            self.deliver_up: 25,
            self.deliver_down: 25,
            self.commit: 20,
            self.make_call: 14,
            self.connect: 10,
            self.settle: 5,
            self.pass_time: 4,
            self.cut: 2,
            self.crash: 1,
            self.abandon: 1,
            self.stop_agent: 0.4,
            self.start_agent: 0.6,
        }
        for step in self.random.choices(list(weights), list(weights.values()), k=steps):
            step()
        self.heal()
        self.check_at_rest()

    # The coordinator

    def start_coordinator(self):
        self.backlog = deque()
        self.machine = Coordinator(
            dict(self.records), self.now, heartbeat_timeout=HEARTBEAT_TIMEOUT
        )

    def commit(self, count=None):
        for _ in range(min(len(self.backlog), count or self.random.randint(1, 6))):
            instruction = self.backlog.popleft()
            if isinstance(instruction, Save):
                self.check_save(instruction)
                apply(instruction, self.records)
            elif isinstance(instruction, Log):
                continue
            elif (stream := self.streams.get(instruction.stream)) and not stream.broken:
                stream.down.append(instruction.message if isinstance(instruction, Send) else None)

    def crash(self):
        for stream in self.streams.values():
            self.break_stream(stream)
            stream.up.clear()
        self.start_coordinator()

    def pass_time(self, seconds=None):
        self.now += seconds or self.random.choice([0.01, 0.1, 1, 3])
        self.backlog += self.machine.tick(self.now)

    # The network

    def deliver_up(self):
        if stream := self.pick(s for s in self.streams.values() if s.up):
            message = stream.up.popleft()
            if message is None:
                self.backlog += self.machine.disconnect(stream.number, self.now)
            else:
                self.backlog += self.machine.receive(stream.number, message, self.now)
        return stream

    def deliver_down(self):
        if stream := self.pick(s for s in self.streams.values() if s.down):
            message = stream.down.popleft()
            if stream.agent.stream is stream:
                self.receive(stream.agent, message)
        return stream

    def cut(self):
        if stream := self.pick(s for s in self.streams.values() if not s.broken):
            self.break_stream(stream)

    def break_stream(self, stream):
        if not stream.broken:
            stream.broken = True
            for pipe in (stream.up, stream.down):
                for _ in range(self.random.randint(0, len(pipe))):
                    pipe.pop()
                pipe.append(None)

    def settle(self):
        while self.connect() or self.deliver_up() or self.deliver_down() or self.backlog:
            self.commit(len(self.backlog))

    # The agents

    def running(self):
        return [agent for agent in self.agents if agent.running]

    def connect(self):
        if agent := self.pick(a for a in self.running() if a.stream is None):
            hello = pb.AgentMessage.Hello(agent=agent.id, joined=agent.joined)
            if agent.task:
                hello.member.task, hello.member.incarnation = agent.task, agent.id
            agent.stream = Stream(next(self.ids), agent, deque([pb.AgentMessage(hello=hello)]))
            self.streams = {n: s for n, s in self.streams.items() if s.up or not s.broken or s.down}
            self.streams[agent.stream.number] = agent.stream
        return agent

    def receive(self, agent, message):
        if message is None:
            self.break_stream(agent.stream)
            agent.stream, agent.attached = None, False
        elif message.HasField("refusal"):
            assert message.refusal.reason == Refusal.SUPERSEDED
            assert any(other.task == agent.task for other in self.agents if other is not agent)
            self.seen["superseded"] += 1
            self.stop(agent)
        elif message.HasField("welcome"):
            assert agent.joined in (0, message.welcome.joined) or self.has_rival(agent)
            agent.joined, agent.attached = message.welcome.joined, True
            agent.view.apply(message.welcome.members)
            for call in agent.calls.values():
                agent.send(call=call)
        elif message.HasField("members"):
            agent.view.apply(message.members)
        elif call := agent.calls.pop(message.reply.number, None):
            self.check_result(agent, call, message.reply.result)

    def has_rival(self, agent):
        return sum(other.task == agent.task for other in self.agents) > 1

    def make_call(self):
        if not (agent := self.pick(a for a in self.running() if len(a.calls) < 3)):
            return
        timeout = self.random.choice([5, 60])
        choices = [
            (6, {"increment": {"key": "counter", "amount": 1}}),
            (3, {"put": {"key": f"once/{next(self.ids)}", "value": {"text": "kept"}}}),
            (2, {"put": {"key": "scratch/a", "value": {"integer": 1}, "overwrite": True}}),
            (2, {"get": {"key": "scratch/a", "wait": True}}),
            (1, {"delete": {"key": "scratch"}}),
            (1, {"cancel_barrier": {"name": "named"}}),
            (8, {"arrive": {"name": "named", "tasks": TASKS[:2], "timeout": timeout}}),
            (4, {"arrive": {"name": "default", "timeout": timeout}}),
            (4, {"arrive": {"purpose": "ALIVE_TASKS", "timeout": timeout}}),
            (3, {"arrive": {"purpose": "PREEMPTION", "timeout": timeout, "step": next(self.ids)}}),
            (0.3, {"report_error": {"message": "broken"}}),
        ]
        [(_, fields)] = self.random.choices(choices, [weight for weight, _ in choices])
        self.call(agent, fields)

    def call(self, agent, fields):
        agent.last_number += 1
        call = Call(number=agent.last_number, unanswered=agent.calls, **fields)
        agent.calls[call.number] = call
        self.requests[agent.id, call.number] = (agent, call)
        agent.send(call=call)

    def abandon(self):
        if agent := self.pick(a for a in self.running() if a.calls):
            number = self.pick(agent.calls)
            del agent.calls[number]
            agent.send(abandon=number)

    def stop_agent(self):
        if agent := self.pick(self.running()):
            if self.random.random() < 0.5:
                agent.send(leave={})
            self.stop(agent)

    def stop(self, agent):
        if agent.stream:
            self.break_stream(agent.stream)
        agent.running, agent.stream = False, None

    def start_agent(self):
        self.agents.append(ModelAgent(next(self.ids), self.random.choice(TASKS)))

    def pick(self, items):
        items = list(items)
        return self.random.choice(items) if items else None

    # Invariants

    def check_save(self, save):
        for change in save.changes:
            if isinstance(change, Write) and change.key.startswith("receipts/"):
                self.check_receipt(pb.StoredReceipt.FromString(change.record))

    def check_receipt(self, receipt):
        ids = [(call.agent, call.number) for call in receipt.calls]
        for call_id in ids:
            assert call_id not in self.stored_results, "a call took effect twice"
            self.stored_results[call_id] = receipt.result
        agents, calls = zip(*(self.requests[call_id] for call_id in ids), strict=True)
        if not calls[0].HasField("arrive") or receipt.result.HasField("error"):
            return
        arrive = calls[0].arrive
        there = sorted((agent.task, agent.id) for agent in agents)
        alive = sorted((m.task, m.incarnation) for m in self.members() if m.state == m.ALIVE)
        wanted = [each for each in alive if not arrive.tasks or each[0] in arrive.tasks]
        assert there == wanted, "a round passed without a live task, or with a dead one"
        assert len(there) >= len(arrive.tasks)
        if arrive.purpose == arrive.ALIVE_TASKS:
            assert [(m.task, m.incarnation) for m in receipt.result.members] == there
        if arrive.purpose == arrive.PREEMPTION:
            assert receipt.result.value.integer == max(call.arrive.step for call in calls)
        self.seen["rounds of several"] += len(there) > 1

    def check_result(self, agent, call, result):
        kind = call.WhichOneof("kind")
        self.seen[result.error.kind] += 1
        if stored := self.stored_results.get((agent.id, call.number)):
            assert result == stored, "an agent heard something other than what was stored"
        elif kind in ("put", "increment", "delete", "arrive") and not result.HasField("error"):
            raise AssertionError("a change was acknowledged before it was stored")
        if kind in ("put", "increment", "delete", "get"):
            assert not result.HasField("error"), result
        if kind == "put" and call.put.key.startswith("once/"):
            assert f"keys/{call.put.key}" in self.records
        if kind == "increment":
            self.sums.append(result.value.integer)

    def members(self):
        records = section(self.records, "members/")
        return [pb.StoredMember.FromString(record).member for _, record in records]

    def heal(self):
        """Stops the faults, and gives every wait the time or the key that it needs."""
        self.agents.append(helper := ModelAgent(next(self.ids), None))
        self.settle()
        self.call(helper, {"put": {"key": "scratch/a", "value": {}, "overwrite": True}})
        for seconds in (HEARTBEAT_TIMEOUT, 60):
            self.settle()
            self.pass_time(seconds)
        self.settle()

    def check_at_rest(self):
        running = self.running()
        assert not any(agent.calls for agent in running), "a call hangs"

        members = self.members()
        present = [(m.task, m.incarnation) for m in members if m.state in (m.ALIVE, m.FAILED)]
        alive = {(m.task, m.incarnation) for m in members if m.state == m.ALIVE}
        assert alive <= {(agent.task, agent.id) for agent in running if agent.task} <= set(present)
        expected = {m.task: (m.incarnation, m.State.Name(m.state)) for m in members}
        for agent in running:
            view = agent.view.members().values()
            assert {str(m.task): (m.incarnation, m.state.name) for m in view} == expected

        total = pb.KeyValue.FromString(self.records.get("keys/counter", b"")).integer
        applied = [self.requests[call_id][1] for call_id in self.stored_results]
        assert total == sum(call.HasField("increment") for call in applied)
        assert len(set(self.sums)) == len(self.sums)
        assert max(self.sums, default=0) <= total

        self.pass_time(4000)
        self.settle()
        assert not list(section(self.records, "receipts/")), "receipts pile up"
