"""A daemon that a test may kill, freeze, cut off and start again."""

from __future__ import annotations

import os
import signal
import socket
from collections.abc import Callable, Mapping
from typing import Any, Self

import psutil

from farhand._cluster import processes
from farhand.testing._checks import wait_until
from farhand.testing._relay import Relay
from farhand_core.net.addresses import Address


class Process:
    """A worker or a coordinator. Others dial `address`, which is its relay's if it has one.

    Attributes:
        settings: What `start` is given. From the first start on, they hold its port.
    """

    def __init__(
        self,
        start: Callable[[dict[str, Any]], processes.Daemon],
        settings: Mapping[str, Any],
        relay: Relay | None = None,
    ) -> None:
        self.relay = relay
        self.settings = dict(settings)
        self._start = start
        self.launch()

    @property
    def address(self) -> str:
        return self.relay.address if self.relay else str(self.settings["listen"])

    def launch(self) -> None:
        self.daemon = self._start(self.settings)
        self.is_frozen = False

    def wait(self) -> Self:
        self.settings["listen"] = str(processes.wait_until_ready([self.daemon])[self.daemon])
        self._lead_relay()
        return self

    def _lead_relay(self) -> None:
        if self.relay:
            self.relay.target = self.settings["listen"]
            self.relay.listen()

    def kill(self) -> None:
        """Its relay stops listening too, as the process's own port does."""
        self.daemon.kill()
        if self.relay:
            self.relay.close()

    def restart(self, *, move: bool = False) -> None:
        """Its relay leads to it from the start: an heir calls a worker before that is ready."""
        self.daemon.kill()
        if move:
            self.settings["listen"] = self.settings["listen"].rpartition(":")[0] + ":0"
        if move and self.relay:
            with socket.create_server(Address.parse(self.settings["listen"])) as probe:
                self.settings["listen"] = str(Address(*probe.getsockname()))
        self._lead_relay()
        self.launch()
        self.wait()

    def stop(self) -> None:
        processes.stop([self.daemon])

    def freeze(self) -> None:
        """Returns once the signal has taken effect."""
        self._signal(signal.SIGSTOP)
        wait_until(lambda: not self.daemon.is_running or self._is_stopped())

    def _is_stopped(self) -> bool:
        return psutil.Process(self.daemon.pid).status() == psutil.STATUS_STOPPED

    def thaw(self) -> None:
        self._signal(signal.SIGCONT)

    def _signal(self, number: signal.Signals) -> None:
        if self.daemon.is_running:  # or else its number may be another's by now
            os.kill(self.daemon.pid, number)
            self.is_frozen = number is signal.SIGSTOP
