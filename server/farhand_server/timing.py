"""A session's side of `farhand.profile`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from farhand_core.timeline import OP, TRANSFER, Timeline, clock
from farhand_protos.v1 import worker_pb2 as pb
from farhand_protos.v1.insight_pb2 import Profile
from farhand_protos.v1.insight_pb2 import Timeline as Part

_ENTRIES_PER_REPLY = 20_000


class Timing:
    """Records an executor's work, and hands the record over in parts that fit a reply.

    Attributes:
        timeline: What is being recorded, while a profile is on.
    """

    def __init__(self) -> None:
        self.timeline: Timeline | None = None
        self._finished = Timeline()

    def add(self, kind: str, name: str, site: int, start: int, id: int, result: Any) -> None:
        if self.timeline is not None:
            self.timeline.add(kind, name, site, start, id, result)

    def add_command(self, command: pb.Command, start: int, values: Mapping[int, Any]) -> None:
        """Notes a command that has just run, if it is one that can take long."""
        match command.WhichOneof("kind"):
            case "receive":
                kind, name = TRANSFER, f"copy from {command.receive.task}"
                site, id = command.receive.site, command.receive.id
            case "move":
                kind, name = TRANSFER, "copy between devices"
                site, id = command.move.site, command.move.id
            case "collective":
                kind, name = OP, pb.CollectivePlan.FromString(command.collective.plan).op
                site, id = command.collective.site, max(command.collective.ids, default=0)
            case _:
                return
        self.add(kind, name, site, start, id, values.get(id))

    def obey(self, command: Profile) -> Part:
        part = Part(now=clock())
        if command.action == Profile.ACTION_START:
            self.timeline = self._finished = Timeline()
        elif command.action == Profile.ACTION_DISCARD:
            self.timeline, self._finished = None, Timeline()
        elif command.action == Profile.ACTION_COLLECT:
            self.timeline = None
            self._fill(part)
        return part

    def _fill(self, part: Part) -> None:
        spans, totals = self._finished.spans, self._finished.totals
        for span in spans[:_ENTRIES_PER_REPLY]:
            part.spans.add(**span._asdict())
        del spans[:_ENTRIES_PER_REPLY]
        while totals and len(part.totals) < _ENTRIES_PER_REPLY:
            (kind, name, site), (count, nanoseconds) = totals.popitem()
            part.totals.add(kind=kind, name=name, site=site, count=count, nanoseconds=nanoseconds)
        part.has_more = bool(spans or totals)
