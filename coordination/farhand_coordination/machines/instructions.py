"""What the state machines ask of the world.

Instructions take effect in order: nothing is sent until every `Save` before it is durable. So no
agent ever sees what a crash could undo.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from farhand_protos.v1 import coordination_pb2 as pb


class Write(NamedTuple):
    key: str
    record: bytes


class Erase(NamedTuple):
    """Removes the records from `start` up to, but not including, `end`."""

    start: str
    end: str

    @classmethod
    def one(cls, key: str) -> Erase:
        return cls(key, key + "\0")

    @classmethod
    def under(cls, key: str) -> Erase:
        return cls(key + "/", key + "0")  # "0" follows "/".


Change = Write | Erase


class Save(NamedTuple):
    """Stores a few changes, to different keys: all of them or none."""

    changes: tuple[Change, ...]


class Send(NamedTuple):
    stream: int
    message: pb.CoordinatorMessage


class HangUp(NamedTuple):
    stream: int


class Log(NamedTuple):
    text: str


Instruction = Save | Send | HangUp | Log


class CallId(NamedTuple):
    """Names a call across streams and coordinators."""

    agent: int
    number: int


def section(records: Mapping[str, bytes], prefix: str) -> Iterator[tuple[str, bytes]]:
    """Yields the records whose keys start with `prefix`, without it."""
    for key, record in records.items():
        if key.startswith(prefix):
            yield key.removeprefix(prefix), record
