"""Two brakes against collapse: under overload, losses and the news of them must not breed more."""

from __future__ import annotations

import collections
import math

# Telling n agents of each of n changes would take n squared messages. The pause between
# broadcasts grows with the audience instead, which caps them at 1,000 messages a second.
_PAUSE_PER_AGENT = 0.001
# News of new tasks alone is less pressing, and comes in floods while a cluster starts.
_SLOWDOWN_FOR_NEWCOMERS = 4
_MOST_SLOWDOWN = 8

CROWD = 20


class Broadcasts:
    """Spaces them out, and more so the longer that tasks keep ending and returning."""

    def __init__(self) -> None:
        self._last = self._last_pressing = -math.inf
        self._slowdown = 1

    def take_turn(self, now: float, audience: int, *, is_pressing: bool) -> bool:
        """Tells whether one may go now, and if so takes it that it does."""
        pause = _PAUSE_PER_AGENT * audience
        if now >= self._last_pressing + 2 * self._slowdown * pause:
            self._slowdown = 1
        slowdown = max(self._slowdown, 1 if is_pressing else _SLOWDOWN_FOR_NEWCOMERS)
        if now < self._last + slowdown * pause:
            return False
        self._last = now
        if is_pressing:
            self._last_pressing, self._slowdown = now, min(2 * self._slowdown, _MOST_SLOWDOWN)
        return True


class Crowd:
    """While many agents are coming back, one that is missing may only be waiting its turn.

    Each counts once, so those that keep reconnecting can't put off the verdict on the rest.
    """

    def __init__(self, heartbeat_timeout: float) -> None:
        self._timeout = heartbeat_timeout
        self._agents: set[int] = set()
        self._times = collections.deque[float](maxlen=CROWD)

    def note_return(self, agent: int, now: float) -> None:
        if agent not in self._agents:
            self._agents.add(agent)
            self._times.append(now)

    def is_returning(self, now: float) -> bool:
        times = self._times
        if times and now >= times[-1] + self._timeout:
            self._agents.clear()
            times.clear()
        return len(times) == CROWD and now < times[0] + 2 * self._timeout  # not a trickle
