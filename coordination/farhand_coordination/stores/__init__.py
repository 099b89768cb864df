"""Where a coordinator's state outlives it: records of bytes, under text keys."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from farhand_coordination.machines.instructions import Save
from farhand_core.errors import FailedPreconditionError, FarhandError

FORMAT_VERSION = 2
"""Format 1 lacks only the tasks' events, so its records stay as they are under the new number."""


def check_format(found: str, where: str) -> None:
    if found not in ("1", str(FORMAT_VERSION)):
        raise FailedPreconditionError(
            f"the state in {where} has format {found}, and this version of Farhand reads formats "
            f"up to {FORMAT_VERSION}; upgrade Farhand, or keep state somewhere else"
        )


class Deposed(Exception):
    """This coordinator may no longer be the store's only writer, and must stop acting as it."""


class Store:
    """The interface of a store. As it stands, it is the one that keeps nothing."""

    is_shared = False
    """Whether several coordinators may use it, so that `lead` can take any length of time."""

    obstacle: FarhandError | None = None
    """Why `lead` can't get on, unless that is only because another coordinator leads."""

    leader = ""
    """Which other coordinator leads, for people to read."""

    async def open(self) -> None:
        """Raises a `FarhandError` if the store can't be used."""

    async def lead(self) -> dict[str, bytes]:
        """Waits until this coordinator is the only writer, then returns every record."""
        return {}

    async def keep_leading(self) -> None:
        """Runs until cancelled, or raises `Deposed`."""
        await asyncio.Event().wait()

    async def commit(self, saves: Sequence[Save]) -> None:
        """Makes `saves` durable, in order. If it fails, some first few of them may be.

        It returns only to a leader, even for no saves, so what is said next isn't stale.
        """

    async def aclose(self) -> None:
        """Lets go of the store, so that another coordinator can lead at once."""
