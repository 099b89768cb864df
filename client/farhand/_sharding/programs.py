"""A plan's steps, as the words that each worker gets. A repeat costs an append for each."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from farhand._remote import exchange
from farhand._remote.device import RemoteDevice
from farhand._remote.handles import Claim, RemoteHandle
from farhand._runtime.device import Device
from farhand._sharding.handles import Form, MeshHandle
from farhand._sharding.steps import Agreed, Move, Number, Replace, Run, Step, Value, Word
from farhand._sharding.tails import Submit, Tail
from farhand_core.errors import LimitExceededError
from farhand_core.specs import TensorSpec, spec_of
from farhand_core.transfer.wire import COMMAND, INLINE_BYTES, KIN, MAX_KIN, SCALAR_WRITERS

_add, _call, _repeat = operator.add, operator.call, itertools.repeat


class Plain(NamedTuple):
    """A result that is an ordinary tensor on one worker."""

    device: RemoteDevice
    spec: TensorSpec


class _Negated(NamedTuple):
    id: Word


_Words: TypeAlias = list[int | Word | _Negated]


class Program:
    """Compiles `steps`, in which the values that outlast them have their ids.

    Args:
        first_free: The id of the first temporary, which derives from that of the last result.
        spent: Values from before, which are released after their last use.
        late: How many of the last steps may be held back.

    Attributes:
        gathered: The bytes of the largest sharded tensor that a worker is to hold whole, or 0.
        gatherer: The op that needs it.
        may_drift: Whether its result is one for `Replicas` to watch.
        overwrites: Whether some workers may make its result in the first operand's memory.
        written: Its result's, if it is an update of only some tiles.
        overlooked: The places of the operands that have a tile which it never reads.
        size: The number of its words.
        tail: What may be held back of them.
    """

    def __init__(
        self,
        devices: Sequence[RemoteDevice],
        steps: Sequence[Step],
        results: Sequence[Form | Plain],
        first_free: Word,
        spent: Collection[Value] = (),
        late: int = 0,
    ) -> None:
        self.results = results
        self.is_single = True
        self.gathered = 0
        self.gatherer = ""
        self.may_drift = self.overwrites = False
        self.written: tuple[int, ...] = ()
        self.overlooked: Sequence[int] = ()
        writer = _Writer(devices, first_free)
        starts = writer.write(steps, spent, len(steps) - late)
        self._held = writer.templates, spent  # until the words that name them are queued
        words = {worker: words for worker, words in enumerate(writer.words) if words}
        self.size = sum(map(len, words.values()))
        links = [devices[worker]._link for worker in words]
        can_wait = all(map(_can_wait, steps))
        queues = exchange.Queues(links, can_wait=can_wait)
        self._submit = queues.submit
        self.tail = Tail(queues, [starts[w] for w in words], writer.templates) if late else None
        # A run works out each distinct word once, and each worker's getter picks its own.
        distinct = list(dict.fromkeys(itertools.chain(*words.values())))
        self._constants = [word for word in distinct if isinstance(word, int)]
        given = [(source, 0) for source in range(first_free[0] + 1)]
        derived = [word for word in distinct if not isinstance(word, int | _Negated) and word[1]]
        negated = [word for word in distinct if isinstance(word, _Negated)]
        order = [*self._constants, *given, *derived, *negated]
        places = {word: place for place, word in enumerate(order)}
        self._sources = [source for source, _ in derived]
        self._offsets = [offset for _, offset in derived]
        self._negated = [places[word.id] for word in negated]
        self._getters = [operator.itemgetter(*map(places.get, own)) for own in words.values()]

    def run(
        self,
        mesh: Device,
        given: list[int],
        old: MeshHandle | list[RemoteHandle] | None = None,
        way: Submit | None = None,
    ) -> Any:
        """Queues the work on all its workers at once. Returns a handle, or a tuple of them.

        Args:
            old: The operand that it `overwrites`, of which only some tiles may stay as they are. A
                Ctrl-C may leave its tensor with these handles, so they come to name the result.
            way: What queues the words, if some are to be held back.
        """
        result: Any
        if self.is_single and type(form := self.results[0]) is Form:
            result = MeshHandle(mesh, form)
            given.append(result.id)
        else:
            made: list[MeshHandle | RemoteHandle] = [
                MeshHandle(mesh, x) if isinstance(x, Form) else RemoteHandle(*x)
                for x in self.results
            ]
            given += [handle.id for handle in made]
            result = made[0] if self.is_single else tuple(made)
        words = self._constants + given
        if self._offsets:
            words += map(_add, map(given.__getitem__, self._sources), self._offsets)
        if self._negated:
            words += [-words[place] for place in self._negated]
        shares: Any = [*map(_call, self._getters, _repeat(words))]
        if way:
            way(result, shares)
            return result
        if old is not None:
            _held, renaming = _renaming(old, result)
            shares = itertools.chain(filter(None, renaming), shares)  # in the same call into C
        self._submit(shares)
        return result


class _Writer:
    def __init__(self, devices: Sequence[RemoteDevice], first_free: Word) -> None:
        self.words: list[_Words] = [[] for _ in devices]
        self.templates: set[Claim] = set()
        self._devices = devices
        self._source, offset = first_free
        self._offsets = [iter(range(offset, MAX_KIN * KIN, KIN)) for _ in devices]

    def write(self, steps: Sequence[Step], spent: Iterable[Value], mark: int) -> list[int]:
        """Returns how many words each worker has before the step numbered `mark`."""
        counts: list[int] = []
        passing = {*spent, *(x for step in steps for x in step.results if x.id is None)}
        last_uses = {x: step for step in steps for x in (*step.results, *step.reads)}
        for number, step in enumerate(steps):
            if number == mark:
                counts += map(len, self.words)
            for value in step.results:
                value.id = value.id or self._new_id(value.worker)
            self._write(step)
            for value in dict.fromkeys((*step.reads, *step.results)):
                if value in passing and last_uses[value] is step:
                    self.words[value.worker].append(_Negated(_id(value)))
        return counts

    def _new_id(self, worker: int) -> Word:
        if (offset := next(self._offsets[worker], None)) is None:
            raise LimitExceededError(f"an op on a mesh has at most {MAX_KIN} steps on each worker")
        return self._source, offset

    def _write(self, step: Step) -> None:
        match step:
            case Run():
                self._run(step)
            case Move([source], [result]):
                sender, receiver = (self._devices[x.worker]._link for x in (source, result))
                exchange.introduce(sender, receiver)
                self.words[source.worker] += (
                    exchange.SEND, step.site, _id(source), receiver.number, _id(result)
                )  # fmt: skip
                self.words[result.worker] += exchange.RECEIVE, step.site, sender.number, _id(result)
            case Agreed(runs):
                workers = sorted({run.worker for run in runs})
                places = exchange.agreement([self._devices[worker]._link for worker in workers])
                for worker, place in zip(workers, places, strict=True):
                    own = [run for run in runs if run.worker == worker]
                    self.words[worker] += exchange.AGREE, step.site, len(own), *place
                    for run in own:
                        self._run(run)
            case Replace([new, old]):
                self.words[new.worker] += COMMAND, _Negated(_id(new)), _id(old)

    def _run(self, run: Run) -> None:
        specs = list(map(spec_of, run.operands))
        device = self._devices[run.worker]
        template = device._template(run.op, specs, run.attrs, run.donate, len(run.results))
        self.templates.add(template)
        words = self.words[run.worker]
        words += template.id, run.site
        for x in run.operands:
            if isinstance(x, Value):
                words.append(_id(x))
            else:
                words += x.words if isinstance(x, Number) else SCALAR_WRITERS[type(x)](x)
        words += map(_id, run.results)


def _renaming(old: MeshHandle | list[RemoteHandle], new: Any) -> tuple[object, Iterable[Any]]:
    """Returns what `old` must keep alive until words are queued, and C calls that make it `new`."""
    if isinstance(old, list):
        return old.copy(), map(old.__setitem__, [slice(None)], [new])
    held = getattr(old, "successor", None)
    return held, map(setattr, (old, old), ("id", "successor"), (new.id, new))


def _can_wait(step: Step) -> bool:
    is_small = all(x.spec.nbytes <= INLINE_BYTES for x in (*step.reads, *step.results))
    return is_small and not isinstance(step, Move | Agreed)


def _id(value: Value) -> Word:
    assert value.id is not None
    return value.id
