"""Making sends before their turn, so that peers have the values by the time they need them.

Eager code gathers a sharded weight just as it uses it, and all workers would then wait for each
other at every layer. But the queue shows what is to come. Only small values go early: they wait
as parcels, and take none of the receiver's memory limit until its own receive has run.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from numpy import ndarray

from farhand_core.ops.base.cells import Cell
from farhand_core.transfer.wire import INLINE_BYTES
from farhand_server.execution.arrivals import Arrivals
from farhand_server.execution.cursor import Cursor
from farhand_server.execution.templates import Template
from farhand_server.post.office import Post

_SIGHT = 2048  # words
_MAX_BYTES = 1 << 20


class Forerunner:
    """It keeps the order of sends and passes no command, so peers get the same parcels, sooner."""

    def __init__(
        self,
        values: dict[int, Any],
        templates: Mapping[int, Template],
        arrivals: Arrivals,
        post: Post,
    ) -> None:
        self._values = values
        self._templates = templates
        self._arrivals = arrivals
        self._post = post
        self._word = 0  # that starts a send
        self._lead = 0  # how many of the next sends have been made

    def send(self, template: Template, site: int, operands: list[Any]) -> None:
        """Follows the instruction, now that it is its turn."""
        self._word = template.define.id
        if self._lead:
            self._lead -= 1
        else:
            self._arrivals.send(site, *operands)

    def run_ahead(self, cursor: Cursor) -> None:
        """Makes the next sends, as far as that takes no op and no wait."""
        if self._lead or not self._is_promising(words := cursor.words_ahead(_SIGHT)):
            return
        nbytes = 0
        for site, value, peer, id in self._upcoming(Cursor(words)):
            if type(value) is not ndarray or value.nbytes > INLINE_BYTES:
                return
            if (nbytes := nbytes + value.nbytes) > _MAX_BYTES or not self._post.has_room(peer):
                return
            self._arrivals.send(site, value, peer, id)
            self._lead += 1

    def _is_promising(self, words: list[int]) -> bool:
        """Guesses at the next send without decoding, since most are of values yet to be made."""
        start = -1
        try:
            while True:
                start = words.index(self._word, start + 1)
                _, _, id, peer = words[start : start + 4]
                if id > 0 and self._post.has_room(peer):  # or else that word was an operand
                    return id in self._values or self._templates[words[words.index(id) - 3]].is_read
        except (ValueError, LookupError):
            return False

    def _upcoming(self, ahead: Cursor) -> Iterator[tuple[Any, ...]]:
        """Yields each send's site and operands, up to anything that might change a value."""
        words, read = ahead.words, dict[int, Any]()
        with contextlib.suppress(Exception):  # a command, the end of sight, or a damaged variable
            for word in filter(lambda word: word >= 0, words):
                template = self._templates[word]
                if template.is_barrier or template.changes or template.is_outward:
                    return
                site, first = next(words), ahead.next_word
                operands, _ = template.read(words, self._values)
                results = list(itertools.islice(words, template.result_count))
                if template.is_exchange and template.name == "send":
                    yield site, read.get(first, operands[0]), *operands[1:]
                elif template.is_read and type(cell := operands[0]) is Cell:
                    read[results[0]] = None if cell.shared_name else cell.read()
                elif template.donates:  # after a Ctrl-C, the program may go on using that id
                    read[first] = None
