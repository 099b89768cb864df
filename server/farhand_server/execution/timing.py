"""A session's side of `farhand.profile`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from farhand_core.specs import TensorSpec
from farhand_core.timeline import OP, TRANSFER, Timeline, clock, node_timer
from farhand_protos.v1 import worker_pb2 as pb
from farhand_protos.v1.insight_pb2 import Profile
from farhand_protos.v1.insight_pb2 import Timeline as Part
from farhand_server.execution.cursor import Cursor
from farhand_server.execution.templates import Template
from farhand_server.hardware.residence import Peak, Residence
from farhand_server.transfer.mailbox import Mailbox

_ENTRIES_PER_REPLY = 20_000

Runners: TypeAlias = tuple[Callable[[Template, Iterator[int]], None], Callable[[pb.Command], None]]
"""What runs an op, and what runs a command."""


class Timing:
    """Records an executor's work, and hands the record over in parts that fit a reply.

    Attributes:
        timeline: What is being recorded, while a profile is on.
    """

    def __init__(
        self, values: Mapping[int, Any], mailbox: Mailbox, memories: Sequence[Residence]
    ) -> None:
        self._memories = memories
        self._peaks: list[Peak] = []
        self._values = values
        self._mailbox = mailbox
        self._charged = 0  # of the bytes that the session has sent
        self._latest = 0  # when the last span ended. One that is around it starts only then
        self.timeline: Timeline | None = None
        self._finished = Timeline()

    def timed(self, cursor: Cursor, runners: Runners) -> Runners:
        """Returns runners that do the same, and record how long they take."""
        run_op, run_command = runners

        def time_op(template: Template, words: Iterator[int]) -> None:
            site, start = cursor.next_word, clock()
            token = node_timer.set(functools.partial(self._start_node, site))
            try:
                run_op(template, words)
            finally:
                node_timer.reset(token)
            id = cursor.last_word if template.result_count else 0
            if not template.is_exchange or template.name == "agree":
                self._add(OP, template.name, site, start, id)

        def time_command(command: pb.Command) -> None:
            start = clock()
            run_command(command)
            self._add_command(command, start)

        return time_op, time_command

    def _start_node(self, call_site: int, name: str, site: int) -> Callable[[], None]:
        start = clock()
        return lambda: self._add(OP, name, site or call_site, start, 0)

    def _note_peak(self, timeline: Timeline, site: int) -> None:
        if (nbytes := sum([peak.nbytes for peak in self._peaks])) > timeline.peak[0]:
            timeline.peak = nbytes, site

    def add_transfer(self, name: str, site: int, start: int, id: int) -> None:
        self._add(TRANSFER, name, site, start, id)

    def add_fused(
        self, start: int, ops: list[tuple[str, int, int, TensorSpec]], times: list[int]
    ) -> None:
        """Shares out the time since `start` among fused ops, in proportion to their own `times`.

        Each has its name, its site, and its result's id and spec.
        """
        assert self.timeline is not None
        self._latest = clock()
        scale = (self._latest - start) / max(sum(times), 1)
        for (name, site, id, spec), time in zip(ops, times, strict=True):
            end = start + int(time * scale)
            self.timeline.add(OP, name, site, start, id, spec, end=end)
            start = end
        self._note_peak(self.timeline, ops[-1][1])

    def obey(self, command: Profile) -> Part:
        part = Part(now=clock())
        if command.action == Profile.ACTION_START:
            self.timeline = self._finished = Timeline()
            self._charged = self._mailbox.sent_bytes
            self._peaks = [memory.watch() for memory in self._memories]
            self._note_peak(self.timeline, 0)
        elif command.action == Profile.ACTION_DISCARD:
            self.timeline, self._finished, self._peaks = None, Timeline(), []
        elif command.action == Profile.ACTION_COLLECT:
            self._note_peak(self._finished, 0)
            self.timeline, self._peaks = None, []
            part.peak_bytes, part.peak_site = self._finished.peak
            self._fill(part)
        return part

    def _add(self, kind: str, name: str, site: int, start: int, id: int) -> None:
        if self.timeline is not None:
            self.timeline.add(kind, name, site, max(start, self._latest), id, self._values.get(id))
            self._note_peak(self.timeline, site)
            self._latest = clock()
            if nbytes := self._mailbox.sent_bytes - self._charged:
                self.timeline.sent[kind, name, site] += nbytes
                self._charged += nbytes

    def _add_command(self, command: pb.Command, start: int) -> None:
        """Notes a command that has just run, if it is one that can take long."""
        match command.WhichOneof("kind"):
            case "move":
                kind, name = TRANSFER, "copy between devices"
                site, id = command.move.site, command.move.id
            case "collective":
                kind, name = OP, pb.CollectivePlan.FromString(command.collective.plan).op
                site, id = command.collective.site, max(command.collective.ids, default=0)
            case _:
                return
        self._add(kind, name, site, start, id)

    def _fill(self, part: Part) -> None:
        spans, totals = self._finished.spans, self._finished.totals
        for span in spans[:_ENTRIES_PER_REPLY]:
            part.spans.add(**span._asdict())
        del spans[:_ENTRIES_PER_REPLY]
        while totals and len(part.totals) < _ENTRIES_PER_REPLY:
            (kind, name, site), (count, nanoseconds) = totals.popitem()
            total = part.totals.add(kind=kind, name=name, site=site, count=count)
            total.nanoseconds, total.nbytes = nanoseconds, self._finished.sent[kind, name, site]
        part.has_more = bool(spans or totals)
