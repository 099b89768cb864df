"""The instructions with which workers pass values to each other, and agree on a write.

    SEND     site, the value, the receiver's number, the id that it gets there
    RECEIVE  site, the sender's number, that id
    AGREE    site, how many ops follow, and the worker's three `Neighbours`

They are plain integers, so a plan can be kept and queued again. Values between two workers match
in order. So each `SEND` is queued with its `RECEIVE`, as a pair, and all workers must see such
pairs in one order. That is also why no set of waits can form a cycle.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from farhand._remote.ids import new_id
from farhand._remote.link import Link
from farhand._remote.spanning import acquaint, drain
from farhand_protos.v1 import worker_pb2 as pb

SEND, RECEIVE, AGREE = new_id(), new_id(), new_id()
"""Templates that have these ids on every worker which has been introduced to another."""

_extend = list.extend

_TENSOR, _INT = pb.OPERAND_KIND_TENSOR, pb.OPERAND_KIND_INT
_TEMPLATES = (
    pb.Define(id=SEND, op="send", operands=[_TENSOR, _INT, _INT]),
    pb.Define(id=RECEIVE, op="receive", operands=[_INT], results=1),
    pb.Define(id=AGREE, op="agree", operands=[_INT] * 4),
)


class Neighbours(NamedTuple):
    """The numbers of a worker's neighbours in a binary tree, with 0 for none."""

    parent: int
    left: int
    right: int


def introduce(first: Link, second: Link) -> None:
    """Has two workers know each other by number. Doing so again changes nothing."""
    acquaint(first, second)
    for link, other in ((first, second), (second, first)):
        if other.number not in link.peers and link.failure is None:
            if not link.peers:
                _define(link)
            link.submit(pb.Command(bind=pb.Bind(number=other.number, peer=other.peer)))
            if other.failure is not None:  # perhaps before `link` was there to be told
                news = pb.PeerLost(session=other.peer.session, failure=other.failure)
                link.interrupt(pb.Command(peer_lost=news))
            link.peers[other.number] = other


def agreement(links: Sequence[Link]) -> list[Neighbours]:
    """Makes workers ready to `AGREE`. Returns the operands for each."""
    if len(links) == 1:
        _define(links[0])
    for child, link in enumerate(links[1:], 1):
        introduce(links[(child - 1) // 2], link)
    numbers = [0, *(link.number for link in links), *itertools.repeat(0, len(links) + 1)]
    return [
        Neighbours(numbers[place // 2], numbers[2 * place], numbers[2 * place + 1])
        for place in range(1, len(links) + 1)
    ]


class Queues:
    """Those of several links, which get their instructions together.

    Args:
        can_wait: Whether those instructions are quick, and have no worker wait for another.
    """

    def __init__(self, links: Sequence[Link], *, can_wait: bool = False) -> None:
        self._codes = [link.batches.code for link in links]
        self._queues = list(zip(links, self._codes, strict=True))
        self._links = links
        self._company = len(links) - 1 if can_wait else 0

    def submit(self, words: Iterable[Iterable[int]]) -> None:
        """Queues instructions on each link: on all, or after a Ctrl-C on none."""
        drain(map(_extend, self._codes, words))
        if not self._company:
            for link in self._links:
                if link.batches.company or len(link.batches.code) > link.mark:
                    link.flush()  # all of them first, since attending to one may wait for others
        for link, code in self._queues:
            if len(code) > link.mark:
                link.attend(self._company)


def _define(link: Link) -> None:
    for define in _TEMPLATES:
        link.submit(pb.Command(define=define))
