"""Lets an eager backward pass go on while the gradient before is on its way.

The words of an op's tail (see `overlap`) are held back, until its result is needed or the next
reduction has begun. A tail exchanges nothing, so the workers still see all exchanges in one order.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from threading import get_ident
from typing import Any, NamedTuple, TypeAlias

from farhand._remote.exchange import Queues

Submit: TypeAlias = Callable[[object, Sequence[Sequence[int]]], None]
"""Takes an op's result, and the words for each of its workers."""


class Tail(NamedTuple):
    """The end of a program. One that only rearranges its operand is all tail.

    Attributes:
        starts: Where it starts in the words for each of `queues`.
        templates: What its words name.
    """

    queues: Queues
    starts: Sequence[int]
    templates: object


class _Held(NamedTuple):
    tail: Tail
    words: Iterator[Sequence[int]]  # so queuing them again queues nothing
    handles: object  # those whose ids are among the words


class Tails:
    """One mesh's. Whoever may need a result calls `release`, on any thread and at any time.

    Attributes:
        threads: Those that are inside its `with` block, and whose ops may be held back.
    """

    def __init__(self) -> None:
        self.threads: set[int] = set()
        self._held: dict[int, _Held] = {}  # by the identity of the result, oldest first

    def __enter__(self) -> None:
        self.threads.add(get_ident())

    def __exit__(self, *_: object) -> None:
        self.release()
        self.threads.discard(get_ident())

    def way_for(self, tail: Tail | None, operands: list[Any]) -> Submit | None:
        """Makes ready for an op. Returns how to queue it, unless that is the usual way."""
        is_dependent = not self._held.keys().isdisjoint(map(id, operands))
        tail = tail if get_ident() in self.threads else None
        if tail and not any(tail.starts):
            return functools.partial(self._hold, tail, [*operands], []) if is_dependent else None
        if is_dependent:
            self.release()
        return tail and functools.partial(self._hold, tail, [], [*self._held])

    def release(self, keys: Iterable[int] | None = None) -> None:
        for key in [*self._held] if keys is None else keys:
            if held := self._held.get(key):
                held.tail.queues.submit(held.words)
                self._held.pop(key, None)

    def _hold(
        self,
        tail: Tail,
        operands: list[Any],
        earlier: list[int],
        result: object,
        shares: Sequence[Sequence[int]],
    ) -> None:
        pairs = list(zip(shares, tail.starts, strict=True))
        held = _Held(tail, iter([words[n:] for words, n in pairs]), (result, operands))
        holding: Any = filter(None, map(self._held.__setitem__, [id(result)], [held]))
        # One call into C does both, so that Ctrl-C can't come between.
        tail.queues.submit(itertools.chain(holding, [words[:n] for words, n in pairs]))
        self.release(earlier)
