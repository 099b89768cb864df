"""Stretches of code that have been fused before, and so need no decoding when a loop repeats them.

Working out a statement such as `b[1:-1] = (a[:-2] + a[2:]) / 2` takes as long as running it on a
hundred thousand elements. Its next turn has the same words but for the ids, which a few calls in C
can check.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from numpy import ndarray

from farhand_core.graphs.fused import Fused, Spoiled
from farhand_core.memory.ownership import is_writable
from farhand_core.ops.base.sweeps import Origins, address
from farhand_core.transfer.wire import COMMAND
from farhand_server.execution.cursor import Cursor
from farhand_server.execution.templates import Template
from farhand_server.hardware.memory import Memory
from farhand_server.values import Failed

_MAX_STARTS = 256
_MAX_VARIANTS = 4
_LAYOUT = operator.attrgetter("shape", "dtype", "strides")


class Group(NamedTuple):
    """Ops that run as one, and the ids of what they take and give.

    Attributes:
        operands: Those that come before `scalars`.
        spent: The positions of the operands that nothing will read again.
        written: Those among them that must be overwritten, since a copy would cost too much.
        made: The result of each op.
        nbytes: The size of all those.
    """

    fused: Fused
    memory: Memory
    operands: list[int]
    scalars: list[Any]
    spent: list[int]
    written: list[int]
    made: list[int]
    outputs: list[int]
    nbytes: int

    def run(
        self,
        values: dict[int, Any],
        check: Callable[[], None],
        times: list[int] | None = None,
        origins: Origins | None = None,
    ) -> bool:
        """Stores the outputs. If it can't, or an op fails, the ops are to be run one by one."""
        ids = self.operands
        try:
            check()
            if set(map(type, map(values.__getitem__, ids))) != {ndarray}:
                return False
            spent = [x for x in self.spent if is_writable(operator.itemgetter(ids[x]), values)]
            if not set(self.written).issubset(spent):
                return False
            operands = [*map(values.__getitem__, ids), *self.scalars]
            arrays = self.fused.run(operands, spent, self.memory, check, times, origins)
        except Spoiled as spoiled:
            values.update({ids[x]: Failed.because(spoiled.error) for x in spoiled.operands})
            return False
        except Exception:
            return False
        if arrays is not None:
            values.update(zip(self.outputs, arrays, strict=True))
        return arrays is not None


class _Stretch:
    """Code, taken apart.

    Attributes:
        ids: For the position of each word that is an id or a release, that id.
        views: The source of each view that it takes.
        is_plain: Whether it holds nothing but the ops that make `made`, views and releases.
    """

    def __init__(self, words: list[int], templates: Mapping[int, Template], made: Collection[int]):
        self.ids: dict[int, int] = {}
        self.views: dict[int, int] = {}
        self.releases: list[int] = []
        self.is_plain = True
        self._cursor = cursor = Cursor(words)
        for word in cursor.words:
            if word < 0:
                self.releases.append(self._note())
            elif word == 0:
                is_update = next(cursor.words) < 0
                self.is_plain = is_update and self._note() in made and bool(next(cursor.words))
                self._note()
            elif template := templates.get(word):
                next(cursor.words)
                operands, _ = template.read(cursor.words, self)  # type: ignore[arg-type]
                reads = [x.id for x in operands if type(x) is _Read]
                self.is_plain = template.result_count == 1 and bool(next(cursor.words))
                if (result := self._note()) not in made:
                    self.is_plain = self.is_plain and template.is_view and len(reads) == 1
                    self.views.update(zip([result], reads, strict=False))
            else:
                self.is_plain = False
            if not self.is_plain:
                break

    def get(self, id: int, default: Any) -> _Read:
        """Stands in for the session's values while an instruction is read."""
        return _Read(self._note())

    def _note(self) -> int:
        id = self.ids[self._cursor.position - 1] = abs(self._cursor.last_word)
        return id


class _Read(NamedTuple):
    id: int
    shape: None = None
    dtype: None = None


class Routine:
    """A group, with its views and releases. It names each id by a slot, in order of appearance."""

    def __init__(
        self, words: list[int], stretch: _Stretch, group: Group, values: Mapping[int, Any]
    ) -> None:
        firsts = {id: position for position, id in reversed(stretch.ids.items())}
        slots = {id: slot for slot, id in enumerate(firsts)}
        self.length = len(words)
        self.op_count = len(group.made) + len(stretch.views)
        spent = [x for x in group.spent if group.operands[x] not in stretch.views]
        self._group = group._replace(spent=spent)
        self._find_ids = operator.itemgetter(*firsts.values())
        # Each word is to be found in a table: these same words, the ids, and the ids negated.
        self._words = words
        places = list(range(len(words)))
        for position, id in stretch.ids.items():
            places[position] = len(words) + slots[id] + (len(slots) if words[position] < 0 else 0)
        self._spell = operator.itemgetter(*places)
        given = {*group.operands, *stretch.views.values()} - set(stretch.views)
        self._layouts = [(slots[id], _LAYOUT(values[id])) for id in given]
        self._views = []
        for id, source in stretch.views.items():
            shape, dtype, strides = _LAYOUT(values[id])
            offset = address(values[id]) - address(values[source])
            self._views.append((slots[id], slots[source], shape, dtype, offset, strides))
        self._operands = [slots[id] for id in group.operands]
        self._origins = [
            (self._operands.index(slot), source, offset)
            for slot, source, _, _, offset, _ in self._views
            if slot in self._operands
        ]
        self._outputs = [slots[id] for id in group.outputs]
        own = {*stretch.views, *group.made} - {*group.outputs}  # nothing outside has seen these
        self._passing = [slots[id] for id in stretch.releases if id in stretch.views]
        self._releases = [slots[id] for id in stretch.releases if id not in own]
        self._unused = [slots[id] for id in stretch.releases if id not in own | given]

    def run(
        self, words: list[int], values: dict[int, Any], check: Callable[[], None]
    ) -> list[int] | None:
        """If these words are its own, does what they say. Returns the ids to release."""
        if len(words) != self.length or not self._group.memory.could_hold(self._group.nbytes):
            return None
        ids = list(map(abs, self._find_ids(words)))
        if COMMAND in ids:  # it is its own negation, so it would pass for a release
            return None
        spelled = self._spell([*self._words, *ids, *map(operator.neg, ids)])
        if list(spelled) != words or len(set(ids)) != len(ids) or not self._fits(ids, values):
            return None
        for slot in self._unused:  # one may be a view that would keep an operand from being reused
            values.pop(ids[slot], None)
        for slot, source, shape, dtype, offset, strides in self._views:
            values[ids[slot]] = ndarray(shape, dtype, values[ids[source]], offset, strides)
        name = ids.__getitem__
        fused, memory, _, scalars, spent, written, made, _, nbytes = self._group
        operands, outputs = list(map(name, self._operands)), list(map(name, self._outputs))
        group = Group(fused, memory, operands, scalars, spent, written, made, outputs, nbytes)
        origins = {at: (values[ids[source]], offset) for at, source, offset in self._origins}
        if not group.run(values, check, None, origins):
            return None
        for slot in self._passing:
            values.pop(ids[slot], None)
        return list(map(name, self._releases))

    def _fits(self, ids: Sequence[int], values: Mapping[int, Any]) -> bool:
        for slot, layout in self._layouts:
            x = values.get(ids[slot])
            if type(x) is not ndarray or _LAYOUT(x) != layout:
                return False
        return True


class Routines:
    """One session's, by the template and the call site of their first op."""

    def __init__(self, templates: Mapping[int, Template], values: dict[int, Any]) -> None:
        self._templates = templates
        self._values = values
        self._known: dict[tuple[int, ...], list[Routine]] = {}
        self._misses: dict[tuple[int, ...], int] = {}

    def run(self, cursor: Cursor, check: Callable[[], None]) -> tuple[int, list[int]] | None:
        """Runs the one that is next at `cursor`, if any. Returns its op count and its releases."""
        position = cursor.position
        start = tuple(cursor.words_at(position, 2))
        for routine in self._known.get(start, ()):
            releases = routine.run(cursor.words_at(position, routine.length), self._values, check)
            if releases is not None:
                cursor.position = position + routine.length - 1
                self._misses[start] = 0
                return routine.op_count, releases
        return None

    def is_due(self, cursor: Cursor, position: int) -> bool:
        """Notes that no routine ran the code at `position`, and tells whether to learn it."""
        start = tuple(cursor.words_at(position, 2))
        if start not in self._misses and len(self._misses) >= _MAX_STARTS:
            self._misses.clear()
            self._known.clear()
        misses = self._misses[start] = self._misses.get(start, 0) + 1
        # Code that runs once isn't worth learning, and code that keeps changing ever less so.
        return misses > 1 and misses.bit_count() == 1

    def learn(self, words: list[int], group: Group) -> None:
        """Hears of code that comes to `group`, before that runs.

        Args:
            words: They end with the first word of the instruction that ended the group, so that
                they are not taken for the start of a longer one.
        """
        start, values = tuple(words[:2]), self._values
        stretch = _Stretch(words[:-1], self._templates, group.made)
        is_sound = all(type(values.get(id)) is ndarray for id in group.operands) and all(
            source not in stretch.views and _is_slice(values.get(id), values.get(source))
            for id, source in stretch.views.items()
        )
        if stretch.is_plain and is_sound:
            older = self._known.get(start, [])[: _MAX_VARIANTS - 1]
            self._known[start] = [Routine(words, stretch, group, values), *older]


def _is_slice(view: Any, source: Any) -> bool:
    """Tells whether `view` can be made again from an offset and strides."""
    if type(view) is not ndarray or type(source) is not ndarray or not view.size:
        return False
    if view is source:  # an op that passes its operand on may be there to check its values
        return False
    is_shared = view.base is source or (view.base is source.base and type(view.base) is ndarray)
    is_plain = source.flags.c_contiguous and source.dtype.kind in "biufc"
    return is_shared and is_plain and view.flags.writeable
