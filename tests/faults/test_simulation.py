"""The stream's state machines under thousands of seeded schedules, with no I/O and no clock."""

import collections
import random

import pytest

from farhand._remote import batches
from farhand._remote.batches import Batches
from farhand_core.errors import InvalidArgumentError
from farhand_core.net.stream import Break, Inbox, Outage, Outbox
from farhand_core.transfer.wire import COMMAND
from farhand_protos.v1 import worker_pb2 as pb


class Connection:
    """Messages on their way. Each end learns of a cut in its own time, and reads on until then."""

    def __init__(self):
        self.up = collections.deque()
        self.down = collections.deque()
        self.sent = 0
        self.is_attached = False


class World:
    """A client and a worker. Each public method is one step of one of their threads."""

    def __init__(self, rng):
        self.rng = rng
        self.batches, self.replies_in = Batches(), Inbox()
        self.batches_in, self.replies = Inbox(), Outbox()
        self.connections = [Connection()]
        self.stream = None  # where the worker sends
        self.queue = collections.deque()
        self.issued, self.ran = [], []
        self.asked, self.answered = [], []

    def issue(self):
        if not self.batches.has_room:
            return
        id = len(self.issued) + 1
        self.issued.append(id)
        if self.rng.random() < 0.7:
            self.batches.code.append(id)
        else:
            self.asked.append(id)
            command = pb.Command(sync=pb.Sync(request=id))
            urgent, nbytes = self.rng.random() < 0.5, self.rng.randrange(batches.BATCH_BYTES)
            self.batches.add_command(command, urgent=urgent, nbytes=nbytes, pin=id)

    def send(self):
        self._send_on(self.connections[-1])

    def send_late(self):
        """The sender of an old connection takes another turn before it notices."""
        self._send_on(self.rng.choice(self.connections))

    def arrive(self):
        self._arrive_on(self.connections[-1])

    def arrive_late(self):
        self._arrive_on(self.rng.choice(self.connections))

    def execute(self):
        if not self.queue:
            return
        batch, reply = self.queue.popleft(), pb.Reply()
        words = iter(batch.code)
        for word in words:
            if word == COMMAND:
                word = batch.commands[next(words)].sync.request
                reply.results.add(request=word)
                if self.rng.random() < 0.5:
                    self._reply(reply)
                    reply = pb.Reply()
            self.ran.append(word)
        reply.executed = batch.number
        self._reply(reply)

    def receive(self):
        if down := self.connections[-1].down:
            reply = down.popleft()
            if self.replies_in.accept(reply.number):
                self.batches.executed(reply.executed)
                self.answered += [result.request for result in reply.results]

    def cut(self):
        self.connections = [*self.connections[-2:], Connection()]

    def check(self):
        assert self.ran == self.issued[: len(self.ran)], "ops run once each, in order"
        assert self.answered == self.asked[: len(self.answered)], "and so do answers arrive"
        kept = self.batches.after(0)
        assert sum(len(sealed.batch.code) for sealed in kept) == self.batches._sent_words
        assert self.batches._sent_words <= batches.WINDOW_WORDS + 2 * batches.BATCH_WORDS
        pinned = {pin for sealed in kept for pin in sealed.pins} | set(self.batches._pins)
        assert pinned >= {id for id in self.asked if id > len(self.ran)}, "pins last until run"

    def settle(self):
        """With no more cuts, all work finishes and both ends forget it."""
        for _ in range(4 * len(self.issued) + 10):
            self.send()
            while self.connections[-1].up:
                self.arrive()
            if self.stream is not self.connections[-1]:
                self.cut()  # a late attach took the stream, which ends the client's call
            self.execute()
            while self.connections[-1].down:
                self.receive()
            if not (self.batches.code or self.batches.after(0) or self.replies):
                break
        assert (self.ran, self.answered) == (self.issued, self.asked)
        assert not self.batches.after(0) and not self.replies
        assert self.batches.has_room and self.batches._sent_bytes == 0

    def _send_on(self, connection):
        if self.batches.is_due:
            self.batches.seal()
        batch = pb.Batch()
        if unsent := self.batches.after(connection.sent):
            batch.CopyFrom(unsent[0].batch)
            connection.sent = batch.number
        batch.acknowledged = self.replies_in.last
        connection.up.append(batch)

    def _arrive_on(self, connection):
        if not connection.is_attached:
            connection.is_attached, self.stream = True, connection
            connection.down.extend(self.replies.after(0))
        if connection.up:
            batch = connection.up.popleft()
            self.replies.acknowledge(batch.acknowledged)
            if self.batches_in.accept(batch.number):
                self.queue.append(batch)

    def _reply(self, reply):
        reply.number = self.replies.last + 1
        self.replies.add(reply)
        self.stream.down.append(reply)


@pytest.mark.parametrize("schedules", [2000, pytest.param(20_000, marks=pytest.mark.slow)])
def test_every_op_runs_exactly_once_under_any_schedule(monkeypatch, schedules):
    monkeypatch.setattr(batches, "BATCH_WORDS", 4)
    monkeypatch.setattr(batches, "WINDOW_WORDS", 12)
    for seed in range(schedules):
        rng = random.Random(seed)
        world = World(rng)
        usual = [world.issue, world.send, world.arrive, world.execute, world.receive]
        rare = [world.cut, world.send_late, world.arrive_late]
        weights = [rng.uniform(1, 8) for _ in usual] + [rng.uniform(0, 2) for _ in rare]
        try:
            for step in rng.choices(usual + rare, weights, k=80):
                step()
                world.check()
            world.settle()
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise


def test_gaps_and_false_acknowledgements_are_refused():
    with pytest.raises(InvalidArgumentError, match="2 came before message 1"):
        Inbox().accept(2)
    with pytest.raises(InvalidArgumentError, match="never sent"):
        Outbox().acknowledge(1)


TIMEOUT = 10.0
PAUSE = 0.02


def test_a_peer_that_is_gone_is_given_up_in_time_and_not_before():
    for seed in range(2000):
        rng = random.Random(seed)
        outage, began, gone = Outage(TIMEOUT), 0.0, rng.uniform(0, 100)
        is_silent = rng.random() < 0.5
        how = Break.SILENT if is_silent else Break.CUT
        now = gone + (rng.uniform(0, 1) + TIMEOUT / 2 if is_silent else 0)
        while not outage.is_final(how, began, now):
            began = now + PAUSE
            now = began + (TIMEOUT / 2 if is_silent else 0)
        assert 0.9 * TIMEOUT <= now - gone <= TIMEOUT + 1 + 2 * PAUSE, seed


def test_a_peer_that_is_in_touch_between_cuts_is_kept():
    for seed in range(2000):
        rng = random.Random(seed)
        outage, now = Outage(TIMEOUT), 0.0
        for _ in range(50):
            began = now + PAUSE
            now = began + rng.expovariate(1 / TIMEOUT)
            assert not outage.is_final(Break.CUT, began, now), seed


def test_a_refusal_is_final_at_once():
    assert Outage(TIMEOUT).is_final(Break.REFUSED, 0.0, 0.0)
