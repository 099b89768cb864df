"""The real planner, logs and replay rules, among toy workers, under a seeded schedule of faults.

    python -m tests.recovery.simulation 10000

A value is a hash of how it came about, so any op that is dropped, repeated or misplaced shows.
"""

import collections
import functools
import itertools
import marshal
import random
import sys
from concurrent.futures import Future

from farhand._remote.recovery import cuts
from farhand._remote.recovery.log import Log
from farhand._remote.recovery.planner import Planner
from farhand._remote.recovery.world import Host, Trouble, group_of
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.recovery.replay import Replay

_FAULTS = ["kill"] * 3 + ["stop"] * 2 + ["wreck", "full"]
_STATED = ("every copy", "no worker has come", "workers with it", "no copy could be made")


class Process:
    def __init__(self, task, incarnation, disk):
        self.is_alive, self.disk, self.sessions, self.held = True, disk, {}, {}
        peer = pb.Peer(task=task, incarnation=incarnation)
        devices = [pb.DeviceInfo(name="CPU:0")]
        info = pb.WorkerInfo(machine=str(id(disk)), devices=devices, wards=[task])
        self.leaves_at = None
        self.host = Host(peer, info, self)

    def has(self, part):
        return any(part in parts for _, parts in self.held.values())

    def hold(self, stream, parts, request=0, is_all=False):
        latest, held = self.held.get(stream, (0, set()))
        self.held[stream] = (
            max(latest, request),
            parts if is_all and request >= latest else held | parts,
        )


class Session:
    """A worker's. It has a current value, which each instruction folds something into."""

    def __init__(self, sim, stream, process, terms):
        self.sim, self.stream, self.process, self.replay = sim, stream, process, Replay(terms)
        self.value, self.has_begun, self.is_over = stream.number, not terms.heard.batch, False
        self.sent, self.batches, self.running = 0, collections.deque(), None
        self.replies, self.parcels = collections.deque(), collections.defaultdict(collections.deque)
        self.cut, self.stalled, self.excused, self.cohort = None, 0, 0, {}
        self.outcomes = {outcome.id for outcome in terms.outcomes}
        self.refusal, self.is_stranded = "", False
        if earlier := process.sessions.get(stream):
            earlier.is_over = True
        process.sessions[stream] = self

    @property
    def is_up(self):
        return self.process.is_alive and not self.is_over

    def begin(self):
        if copy := self.replay.terms.copy if self.replay.terms.copy.parts else None:
            if not self.sim.can_gather(self.process, copy):
                self.is_over, self.refusal = True, "every copy of its tensors is gone"
                return
            self.process.hold(self.stream, {copy.parts[0].id})
            self.value = self.sim.parts[copy.parts[0].id]
        self.has_begun = True
        self.replies.append(pb.Reply(effort=pb.Effort()))

    def work(self):
        """Does one thing, and tells whether there was any to do."""
        replay = self.replay
        if not self.has_begun:
            return self.begin() or True
        if self.running is None:
            if self.cut and self.cut[0].batch <= replay.batch:
                return self.save() or True
            if not self.batches:
                return False
            number, data = self.batches.popleft()
            assert number == replay.batch + 1
            replay.batch, self.running = number, collections.deque(marshal.loads(data))
        if self.running and not self.run(*self.running[0]):
            return False
        if self.running:
            self.running.popleft()
        if not self.running:
            self.running = None
            replay.is_quiet &= not replay.has_passed_heard
            seconds = self.sim.rng.choice([0, 0, 0, 2])
            self.replies.append(pb.Reply(executed=replay.batch, effort=pb.Effort(seconds=seconds)))
        return True

    def run(self, kind, id, other):
        if kind == "send":
            self.parcels[other].append((id, self.value))
        elif kind == "receive":
            return self.receive(id, self.sim.streams[other])
        elif kind == "save" and id not in self.outcomes:
            assert id not in self.sim.saves_heard, "a save was repeated"
            self.replies.append(pb.Reply(outcomes=[pb.Outcome(id=id)]))
        elif kind == "fetch" and self.replay.is_quiet:
            self.replay.is_quiet = id != self.replay.terms.heard.request
        elif kind == "fetch":
            result = pb.Result(request=id, info=pb.WorkerInfo(sessions=self.value or 0))
            reply = pb.Reply(results=[result], reached=id, executed=self.replay.batch - 1)
            self.replies.append(reply)
        elif kind == "op":
            self.value = fold(self.value, id)
        return True

    def receive(self, id, sender):
        source = self.cohort.get(sender) or self.cohort.setdefault(sender, sender.session)
        if sender.failure or self.excused == id:
            self.value = None
        elif not source.is_up:
            if self.stalled != id:
                self.stalled = id
                stall = pb.Failure(origin=id)
                stall.error.task = source.process.host.peer.task
                self.replies.append(pb.Reply(stalled=stall))
            return False
        elif not (parcels := source.parcels[self.stream.number]):
            return False
        else:
            sent, value = parcels.popleft()
            assert sent == id, "a cut fell between a send and its receive"
            self.value = fold(self.value, value)
        return True

    def save(self):
        (cut, answer), self.cut = self.cut, None
        result = pb.Result(request=cut.request)
        if self.sim.is_full:
            result.failure.error.message = "the disk is full"
        elif cut.batch == self.replay.batch:
            part = result.parts.add(id=self.sim.new_id()).id
            self.sim.parts[part] = self.value
            self.process.hold(self.stream, {part}, cut.request)
        self.replies.append(functools.partial(answer, result))


def fold(value, other):
    return None if value is None or other is None else hash((value, other)) % (1 << 62) or 1


class Stream:
    def __init__(self, sim, number, process):
        self.number, self.task, self.needs = number, process.host.peer.task, process.host.info
        self.log, self.code, self.partners = Log(), [], set()
        self.trouble = self.stall = self.failure = None
        self.uploads, self.is_held, self.has_started = 0, False, True
        self.expected = number
        self.session = Session(sim, self, process, pb.Replay())

    def __hash__(self):
        return self.number  # so that sets of streams have one order

    @property
    def host(self):
        return self.session.process.host

    @property
    def is_leaving(self):
        return self.session.process.leaves_at is not None

    def hold(self, is_held):
        self.is_held = is_held

    def seal(self):
        if self.code:
            self.log.add(marshal.dumps(self.code))
            self.code = []
        return self.log.last


class Simulation:
    """Is the planner's `World`."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.new_id = itertools.count(100).__next__
        self.now, self.is_nudged, self.is_full = 0.0, False, False
        self.parts, self.saves_heard, self.awaited, self.calls = {}, set(), {}, []
        self.seen = collections.Counter()
        count = rng.randint(1, 4)
        disks = [[] for _ in range(rng.randint(1, count))]
        self.processes = [self.launch(n, disks[n % len(disks)]) for n in range(count)]
        used = self.processes[: rng.randint(max(1, count - 1), count)]
        self.streams = {n: Stream(self, n, process) for n, process in enumerate(used, 1)}
        self.planner = Planner(self)
        self.steps, self.faults = rng.randint(10, 60), rng.randint(1, 4)

    def launch(self, number, disk):
        process = Process(f"/job:worker/replica:0/task:{number}", self.new_id(), disk)
        disk.append(process)
        return process

    def run(self):
        idle = 0
        while self.steps or self.awaited:
            idle = 0 if self.turn() else idle + 1
            self.now += 0.05 if idle < 5 else 0.5
            assert self.now < 1000, "it hangs"
        for stream in self.streams.values():
            if stream.failure:
                self.check_justified(stream.failure.error.message)
        return self.seen

    def check_justified(self, reason):
        (kind,) = [kind for kind in _STATED if kind in reason]
        seen = self.seen
        seen[kind] += 1
        if kind == "every copy":  # one loss does it only if all was on that machine
            faults = seen["kill"] + seen["wreck"] + seen["stop"]
            assert faults > 1 or seen["lone wreck"] or seen["full"]
        elif kind == "no worker has come":
            assert seen["deserted"]
        else:
            assert seen["full"] if kind == "no copy could be made" else seen["kill"] > 4

    def turn(self):
        """Lets some of all that could happen do so. Tells whether anything did."""
        rng, is_lively = self.rng, False
        if self.faults and rng.random() < 0.04:
            self.faults -= 1
            self.harm()
        if self.steps and rng.random() < 0.7:
            is_lively |= self.issue()
        live = [stream for stream in self.streams.values() if not stream.failure]
        for stream in live:
            for act in (self.send, self.execute, self.execute, self.listen):
                is_lively |= rng.random() < 0.7 and act(stream)
        for call in [call for call in self.calls if rng.random() < 0.5]:
            self.calls.remove(call)
            call()
            self.is_nudged = is_lively = True
        if (self.is_nudged or self.planner.is_busy) and rng.random() < 0.8:
            self.is_nudged = False
            self.planner.step(live, self.now)
        for number, process in enumerate(self.processes):
            if process.is_alive and process.leaves_at is not None:
                self.see_off(process, live)
            if not process.is_alive and self.now > process.comeback:
                self.processes[number] = self.launch(number, process.disk)
        return is_lively

    def see_off(self, process, live):
        """One that was asked to stop does so once nobody needs it, or its time is up."""
        is_needed = any(
            not x.has_started or (x.session.process is process and not x.session.is_stranded)
            for x in live
        )
        if self.now > process.leaves_at or not is_needed:
            self.seen["kill" if is_needed else "left in time"] += 1
            process.is_alive, process.comeback = False, self.now + self.rng.choice([0, 1, 9, 999])
            self.seen["deserted"] += not any(other.is_alive for other in self.processes)

    def harm(self):
        rng = self.rng
        victim, kind = rng.choice(self.processes), rng.choice(_FAULTS)
        self.seen[kind] += 1
        if kind == "stop":
            victim.leaves_at, self.is_nudged = victim.leaves_at or self.now + 25, True
            return
        if kind == "full":
            self.is_full = not self.is_full
            return
        hosts = {x.session.process.host.info.machine for x in self.streams.values()}
        self.seen["lone wreck"] += kind == "wreck" and len(hosts) == 1
        for process in [victim] if kind == "kill" else victim.disk:
            if process.is_alive:
                process.is_alive, process.comeback = False, self.now + rng.choice([0, 1, 3, 9, 999])
            if kind == "wreck":
                process.held = {}
        self.seen["deserted"] += not any(process.is_alive for process in self.processes)
        self.seen["lone wreck"] += len(hosts) == 1 < len({id(p.disk) for p in self.processes})

    def issue(self):
        rng, id = self.rng, self.new_id()
        stream, other = rng.choices(list(self.streams.values()), k=2)
        if stream.is_held or (self.awaited and rng.random() < 0.8):
            return False
        self.steps -= 1
        kind = rng.choice(["op", "op", "send", "send", "save", "fetch", "mark"])
        if kind == "send" and other is not stream:
            stream.partners.add(other)
            other.partners.add(stream)
            stream.code.append(("send", id, other.number))
            other.code.append(("receive", id, stream.number))
            other.expected = fold(other.expected, stream.expected)
        elif kind == "mark" and not stream.failure:
            self.planner.cuts.marks.append({x: x.seal() for x in group_of(stream)})
        elif kind in ("op", "save"):
            stream.code.append((kind, id, 0))
            stream.expected = fold(stream.expected, id) if kind == "op" else stream.expected
        for each in self.streams.values() if not self.steps else [stream] * (kind == "fetch"):
            if not each.failure:
                each.code.append(("fetch", request := self.new_id(), 0))
                self.awaited[request] = each, each.expected
        return True

    def send(self, stream):
        session = stream.session
        if stream.trouble:
            return False
        if stream.code:
            stream.seal()
            self.is_nudged = True
        if unsent := stream.log.after(session.sent):
            session.sent = unsent[0]
            session.batches.append(unsent)
        return bool(unsent)

    def execute(self, stream):
        return stream.session.is_up and stream.session.work()

    def listen(self, stream):
        session = stream.session
        if stream.trouble or (session.is_up and not session.replies):
            return False
        if not session.is_up and (not session.replies or self.rng.random() < 0.5):
            why, stream.stall = session.refusal or f"{stream.task} is lost", None
            stream.trouble = Trouble(why, stream.has_started, bool(session.refusal))
        elif callable(reply := session.replies.popleft()):
            reply()
        else:
            self.hear(stream, reply)
        self.is_nudged = True
        return True

    def hear(self, stream, reply):
        stream.log.hear(reply)
        stream.has_started = True
        self.saves_heard.update(outcome.id for outcome in reply.outcomes)
        if reply.HasField("stalled"):
            stream.stall = reply.stalled
        for result in reply.results:
            _, expected = self.awaited.pop(result.request)  # which no result does twice
            if result.info.sessions != expected:
                assert not result.info.sessions, "a value is wrong"
                assert any(x.failure for x in self.streams.values()) or self.seen["excused"]

    def can_gather(self, process, copy):
        holders = {peer.incarnation for peer in copy.holders}
        near_or_alive = [*process.disk, *(other for other in self.processes if other.is_alive)]
        return process.has(copy.parts[0].id) or any(
            other.host.peer.incarnation in holders and other.has(copy.parts[0].id)
            for other in near_or_alive
        )

    def later(self, work):
        future = Future()
        self.calls.append(lambda: future.set_result(work()))
        return future

    # For the planner

    def survey(self, tasks):
        hosts = [
            process.host for process in self.processes if process.is_alive and not process.leaves_at
        ]
        return self.later(lambda: [h for h in hosts if tasks is None or h.peer.task in tasks])

    def enlist(self):
        return self.later(lambda: None)

    def save(self, group, mark, movers):
        if group_of(next(iter(group))) != group:
            return None
        request, futures = self.new_id(), {stream: Future() for stream in group}
        self.seen["cut" if mark is None else "cut at a mark"] += 1
        mark = mark or {stream: stream.seal() for stream in group}
        for stream, batch in mark.items():
            stream.log.is_kept = True
            stream.session.cut = pb.Cut(request=request, batch=batch), futures[stream].set_result
        for mover in movers:
            mover.log.gate = mark[mover]
        return request, mark, futures

    def keep(self, keeper, stream, custody):
        session, parts = keeper.session, {part.id for part in custody.copy.parts}

        def work():
            if not session.is_up or (parts and not self.can_gather(session.process, custody.copy)):
                return "it is lost"
            session.process.hold(stream, parts, custody.request, custody.is_all)
            return ""

        return self.later(work)

    def adopt(self, stream, cut, copy):
        stream.log.start_at(cut, copy)

    def forgo(self, stream, flaw):
        stream.log.give_up(flaw)

    def release(self, stream):
        assert stream.session.replay.batch == stream.log.cut, "it has run past its last cut"
        stream.trouble, self.is_nudged = Trouble("it was shut down", is_planned=True), True

    def strand(self, stream):
        stream.session.is_stranded = True

    def rewind(self, placements):
        if group_of(next(iter(placements))) != placements.keys():
            return False
        for stream, placement in placements.items():
            self.seen["move"] += not stream.trouble and placement.host is not stream.host
            self.seen["replay from a cut" if stream.log.cut else "replay"] += 1
            terms = stream.log.rewind(placement.host.peer)
            stream.session = Session(self, stream, placement.host.address, terms)
            stream.trouble = stream.stall = None
            stream.has_started = False
        for stream in placements:
            stream.session.cohort = {other: other.session for other in placements}
        return True

    def proceed(self, stream):
        gone = any(other.failure for other in stream.partners)
        assert gone or self.seen["full"], "a copy failed, though both ends could be rebuilt"
        self.seen["excused"] += 1
        stream.session.excused, stream.stall = stream.stall.origin, None

    def give_up(self, stream, reason):
        stream.failure, stream.is_held, self.is_nudged = pb.Failure(), False, True
        stream.failure.error.message = reason
        self.awaited = {id: each for id, each in self.awaited.items() if each[0] is not stream}

    def tell(self, news, *, is_bad=True):
        pass


def simulate(seeds):
    """Returns how often each thing happened."""
    seen, limit = collections.Counter(), cuts.LOG_BYTES
    cuts.LOG_BYTES = 3000
    try:
        for seed in seeds:
            try:
                seen += Simulation(seed).run()
            except Exception as error:
                error.add_note(f"The seed was {seed}.")
                raise
    finally:
        cuts.LOG_BYTES = limit
    return seen


if __name__ == "__main__":
    print(dict(simulate(range(int(sys.argv[1])))))
