"""Daemons as child processes that can't outlive this one."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import selectors
import subprocess
import sys
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from farhand_core.daemon import lifetime
from farhand_core.errors import DeadlineExceededError, UnavailableError, from_proto
from farhand_core.names import TaskName
from farhand_core.net import forks
from farhand_core.net.addresses import Address
from farhand_protos.v1 import common_pb2
from farhand_server.config import WorkerConfig
from farhand_server.hardware import machine

_START_SECONDS = 120.0
STOP_SECONDS = 3.0
_POLL = 0.1

_daemons: weakref.WeakSet[Daemon] = weakref.WeakSet()


class Daemon:
    """Runs a module that calls `lifetime.serve_for_launcher`.

    The daemon stops when its standard input closes, which even a parent that is killed can't fail
    to do. It has a process session of its own, so Ctrl-C in a terminal or notebook leaves it be.
    """

    def __init__(
        self,
        module: str,
        settings: Mapping[str, Any],
        name: str,
        environment: Mapping[str, str] | None = None,
        *,
        python: Sequence[str] = (sys.executable,),
    ) -> None:
        """`python` is the command that runs an interpreter, which may be on another machine."""
        self.name = name
        # -P keeps files in the current folder from shadowing the standard library.
        self._process = subprocess.Popen(
            [*python, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env={**os.environ, **(environment or {})},
            start_new_session=True,
        )
        self.pid = self._process.pid
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        _daemons.add(self)
        with contextlib.suppress(BrokenPipeError):  # waiting for it says how it ended
            self._input.write(lifetime.pack_settings(settings).encode() + b"\n")

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    @property
    def status(self) -> int | None:
        """Its exit status once it has ended, which for a signal is negative."""
        return self._process.poll()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._close_pipes()

    def _close_pipes(self) -> None:
        self._input.close()
        self._output.close()

    def _read_report(self) -> Address | None:
        line = self._output.readline()
        if not line:
            raise UnavailableError(
                f"{self.name} exited with status {self._process.wait()} at start"
            )
        if (start := line.find(f'{{"{lifetime.REPORT}"'.encode())) < 0:
            return None
        report = json.loads(line[start:])
        self.pid = report[lifetime.REPORT]
        if "address" not in report:
            message = f"{self.name} didn't start: {report['message']}"
            raise from_proto(common_pb2.Error(kind=report["kind"], message=message))
        return Address.parse(report["address"])


def start_coordinator(settings: Mapping[str, Any]) -> Daemon:
    return Daemon("farhand_coordination", settings, "the coordinator", _blas_environment(1))


def start_worker(config: WorkerConfig, variables: Mapping[str, str] | None = None) -> Daemon:
    """Starts a worker, which finds users' modules where this process would."""
    environment = {**_blas_environment(config.threads or 1), **(variables or {})}
    if config.plugins or config.allow_code:
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    name = str(TaskName(config.job, config.replica, config.task))
    return Daemon("farhand_server", dataclasses.asdict(config), name, environment)


def wait_until_ready(daemons: Iterable[Daemon]) -> dict[Daemon, Address]:
    """Returns where each daemon listens, or raises as soon as any of them fails."""
    deadline = time.monotonic() + _START_SECONDS
    addresses = {}
    with selectors.DefaultSelector() as starting:
        for daemon in daemons:
            starting.register(daemon._output, selectors.EVENT_READ, daemon)
        while pending := starting.get_map():
            if time.monotonic() > deadline:
                names = ", ".join(key.data.name for key in pending.values())
                raise DeadlineExceededError(f"{names} didn't start within {_START_SECONDS:g} s")
            for key, _ in starting.select(_POLL):
                if address := key.data._read_report():
                    starting.unregister(key.fileobj)
                    addresses[key.data] = address
    return addresses


def stop(daemons: Sequence[Daemon], patience: float = 0.0) -> None:
    """Ends the daemons, which have `patience` seconds to do so before they get a signal."""
    try:
        for daemon in daemons:  # first, which tells each that it will have no successor
            daemon._close_pipes()
        _wait([daemon._process for daemon in daemons], patience)
    finally:
        end_all([daemon._process for daemon in daemons])


def end_all(children: Sequence[subprocess.Popen[bytes]]) -> None:
    """Asks the processes to stop, and kills those that are frozen or too busy to."""
    for child in children:
        child.terminate()
    try:
        _wait(children, STOP_SECONDS)
    finally:
        for child in children:
            child.kill()
            child.wait()


def _wait(children: Sequence[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for child in children:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(max(0.0, deadline - time.monotonic()))


def _blas_environment(threads: int) -> dict[str, str]:
    if machine.blas_threads_are_set():
        return machine.quiet_blas()
    return dict.fromkeys(machine.BLAS_THREAD_VARIABLES, str(threads)) | machine.quiet_blas()


def _let_go_after_fork() -> None:
    """Keeps a forked child from holding the daemons' lifelines open."""
    for daemon in _daemons:
        daemon._close_pipes()


forks.in_each_child(_let_go_after_fork)
