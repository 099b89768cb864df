"""Where an executor is in a batch's code."""

from __future__ import annotations

import itertools
import operator
import struct
from collections.abc import Iterator

from farhand_core.transfer.wire import COMMAND


class Cursor:
    """Ops take their words straight from `words`. The rare look around asks how many are left."""

    __slots__ = ("_code", "words")

    def __init__(self, code: list[int]) -> None:
        self._code = code
        self.words = iter(code)

    @property
    def is_at_end(self) -> bool:
        return not operator.length_hint(self.words)

    @property
    def last_word(self) -> int:
        return self._code[self.position - 1]

    @property
    def next_word(self) -> int:
        return self._code[self.position]

    @property
    def next_instruction(self) -> int:
        """The first word of the next op or command, or 0 at the end."""
        for position in range(self.position, len(self._code)):
            if self._code[position] >= 0:
                return self._code[position]
        return 0

    def flaw(self, error: Exception, commands: int) -> str | None:
        """Says what is wrong with the words, if it was taking them that raised `error`."""
        if isinstance(error, struct.error) or (isinstance(error, StopIteration) and self.is_at_end):
            return "an instruction is cut short"
        words = self._code[max(self.position - 2, 0) : self.position]
        if isinstance(error, KeyError) and list(error.args) == words[-1:]:
            return f"no template has the id {error}"
        if isinstance(error, IndexError) and words[:-1] == [COMMAND] and words[1] >= commands:
            return f"the batch has no command {words[1]}"
        return None

    def releases_ahead(self) -> Iterator[int]:
        """Yields the ids that are released before the next op or command."""
        ahead = map(self._code.__getitem__, range(self.position, len(self._code)))
        return map(operator.neg, itertools.takewhile(lambda word: word < 0, ahead))

    def words_from(self, start: int) -> list[int]:
        """Returns the words that have been taken since the position `start`."""
        return self._code[start : self.position]

    def words_at(self, position: int, count: int) -> list[int]:
        return self._code[position : position + count]

    def words_ahead(self, count: int) -> list[int]:
        return self.words_at(self.position, count)

    @property
    def position(self) -> int:
        return len(self._code) - operator.length_hint(self.words)

    @position.setter
    def position(self, position: int) -> None:
        """Only until `words` has run out, which a list's iterator never forgets."""
        self.words.__setstate__(position)  # type: ignore[attr-defined]
