"""Places where a higher layer takes part in a lower one's work, which need not know of it."""

from __future__ import annotations

from typing import Generic, TypeVar

Observer = TypeVar("Observer")


class Hook(Generic[Observer]):
    """Holds one observer for the whole process, or none. A hot path only has to test `observer`."""

    __slots__ = ("observer",)

    def __init__(self) -> None:
        self.observer: Observer | None = None

    def attach(self, observer: Observer) -> None:
        self.observer = observer

    def detach(self, observer: Observer) -> None:
        """Removes `observer`, unless another has taken its place."""
        if self.observer == observer:
            self.observer = None
