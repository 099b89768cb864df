"""Tells a worker that has gone silent from a client that is offline, by asking everyone else."""

from __future__ import annotations

import functools
import logging
import math
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from farhand._base import background
from farhand._remote.probe import probe
from farhand._remote.roster import Roster
from farhand_coordination.agent import Agent
from farhand_core.errors import DeadlineExceededError, FarhandError, UnavailableError
from farhand_core.net import descriptors
from farhand_core.net.addresses import Address
from farhand_core.net.stream import Break, Outage
from farhand_core.net.transport import Dialer

log = logging.getLogger("farhand")

_ASKED = 8  # addresses of workers in one round
_ANSWER_SECONDS = 2.0
_HEAD_START = 0.1  # for the coordinator, which has a connection open and so costs the least to ask
_FRESH_SECONDS = 0.25  # for which one round serves everyone who asks


class Reach:
    """One session's view of whether any of its cluster answers."""

    def __init__(self, dialer: Dialer, roster: Callable[[], Roster]) -> None:
        self._dialer = dialer
        self._roster = roster
        self._asking = threading.Lock()
        self._asked = self._missed = -math.inf
        self._answers: SimpleQueue[None] = SimpleQueue()
        self._is_closed = False
        self._paused: set[object] = set()

    @property
    def has_coordinator(self) -> bool:
        return self._roster().agent is not None

    def is_offline(self) -> bool:
        """Tells whether nothing answers, or nothing did so lately that not all is back yet.

        It takes a lock, and up to two seconds. So it is not for users' threads.
        """
        with self._asking:
            if not self._is_closed and time.monotonic() > self._asked + _FRESH_SECONDS:
                if not self._anyone_answers():
                    self._missed = time.monotonic()
                self._asked = time.monotonic()
        return time.monotonic() < self._missed + self._dialer.heartbeat_timeout + _ANSWER_SECONDS

    def pause(self, link: object, why: object, seconds: float) -> None:
        """Notes that a link is waiting out an outage, and tells the user of the first."""
        with self._asking:
            if not self._paused and not self._is_closed:
                log.warning(
                    "nothing in the cluster answers (%s), so this process seems to be offline. "
                    "Workers keep its tensors, and it waits for up to %.0f s more",
                    *(why, seconds),
                )
            self._paused.add(link)

    def resume(self, link: object, *, is_back: bool) -> None:
        """Notes that a link has an answer, or has ended."""
        if link in self._paused:
            self._paused.discard(link)
            if is_back and not self._paused:
                log.warning("the cluster answers again")

    def close(self) -> None:
        self._is_closed = True
        self._answers.put(None)

    def _anyone_answers(self) -> bool:
        answers = self._answers = SimpleQueue()
        roster = self._roster()
        patience = min(_ANSWER_SECONDS, self._dialer.heartbeat_timeout / 2)

        def ask(question: Callable[[], bool]) -> None:
            background.spawn(lambda: answers.put(None) if question() else None, "farhand-probe")

        if roster.agent is not None:
            ask(functools.partial(_coordinator_answers, roster.agent, patience))
            if background.arrives(answers, _HEAD_START):
                return True
        members = sorted(roster.members().values(), key=lambda member: not member.alive)
        addresses = [a for m in members for a in (m.address, m.external_address) if a is not None]
        for address in addresses[:_ASKED]:
            ask(functools.partial(_worker_answers, address, self._dialer))
        return background.arrives(answers, patience)


class Vigil:
    """Decides when one worker's silence is a loss: if others answer, or else once the lease ends.

    Attributes:
        is_paused: Whether the worker would be lost by now, if this process weren't offline.
    """

    def __init__(self, reach: Reach, heartbeat_timeout: float, lease: float) -> None:
        self.is_paused = False
        self._reach = reach
        self._lease = lease
        self._outage = Outage(heartbeat_timeout)
        self._lease_end = math.inf  # while the worker is out of reach
        self._has_answered = False

    def answered(self) -> None:
        self._outage.end()
        self._lease_end, self._has_answered, self.is_paused = math.inf, True, False
        self._reach.resume(self, is_back=True)

    def end(self) -> None:
        self._reach.resume(self, is_back=False)

    def verdict(self, how: Break, cause: FarhandError, began: float) -> str | None:
        """Notes the break of a call that was made at `began`. Returns why to give up, if so."""
        now = time.monotonic()
        is_overdue = self._outage.is_final(how, began, now)
        is_mere_cut = how is Break.CUT and self._lease_end == math.inf
        self._lease_end = min(self._lease_end, now + self._lease)
        # With nothing at stake there, and no word that the worker is up, there is no cause to wait.
        may_wait = self._has_answered or self._reach.has_coordinator
        # This asks before the worker is overdue too, since the outage may end just as it is.
        is_offline = may_wait and not is_mere_cut and self._reach.is_offline()
        if not is_overdue:
            return None
        if not (is_offline or descriptors.is_shortage(cause)):
            return str(cause)
        if now >= self._lease_end:
            return f"{cause}, and the lease of {self._lease:g} s has run out"
        self._reach.pause(self, cause, self._lease_end - now)
        self.is_paused = True
        return None


def _coordinator_answers(agent: Agent, patience: float) -> bool:
    try:
        agent.task_states(timeout=patience)
    except FarhandError as error:
        return _is_refusal(error)
    return True


def _worker_answers(address: Address, dialer: Dialer) -> bool:
    try:
        probe(address, dialer)
    except DeadlineExceededError:  # it is only busy
        return True
    except FarhandError as error:
        return isinstance(error, UnavailableError) and _is_refusal(error)
    return True


def _is_refusal(error: FarhandError) -> bool:
    """A machine that refuses a connection shows that the network leads there."""
    return "connection refused" in str(error).lower()
