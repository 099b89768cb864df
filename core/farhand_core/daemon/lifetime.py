"""A daemon's life as a process: how a launcher starts it, and when it stops."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

from farhand_core.errors import FarhandError
from farhand_core.net import certificates
from farhand_core.net.addresses import Address
from farhand_core.net.tls import TLS
from farhand_core.platforms import IS_POSIX

Config = TypeVar("Config")

REPORT = "farhand-pid"
"""The first key of a daemon's report, which tells that from what a login script prints."""

_lifelines: list[Any] = []


def stop_signals() -> list[signal.Signals]:
    """SIGHUP, for a terminal that has closed, is among them unless `nohup` turned it off."""
    is_heeded = IS_POSIX and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGINT, *([signal.SIGHUP] if is_heeded else [])]


def on_stop_signal(stop: Callable[[], None]) -> None:
    """Calls `stop`, on the main thread, for each of `stop_signals`."""
    for number in stop_signals():
        signal.signal(number, lambda *_: stop())


def on_impatience(hurry: Callable[[], None]) -> None:
    """During a stop, calls `hurry` at Ctrl-C or if the parent lets go. SIGTERM may come twice."""
    signal.signal(signal.SIGINT, lambda *_: hurry())
    signal.signal(signal.SIGTERM, lambda *_: hurry() if is_deserted() else None)


def end_with_parent() -> None:
    """Sends this process SIGTERM once its standard input, a pipe from its parent, closes."""

    def watch() -> None:
        while os.read(sys.stdin.fileno(), 4096):
            pass
        os.kill(os.getpid(), signal.SIGTERM)

    _lifelines.append(sys.stdin)
    threading.Thread(target=watch, name="farhand-lifeline", daemon=True).start()


def is_deserted() -> bool:
    """Tells whether this process ends with a parent that has let go, and so gets no successor."""
    return bool(_lifelines and select.select(_lifelines, [], [], 0)[0])


def pack_settings(settings: Mapping[str, Any]) -> str:
    """Returns a line for a new daemon, with a certificate to spare it the cost of making one."""
    fields = dict(settings)
    if fields.get("token") and fields.get("tls") is None:
        fields["identity"] = certificates.identity(fields["token"].strip())
    return json.dumps(fields, default=os.fspath)


def unpack_settings(line: str) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(line)
    if identity := fields.pop("identity", None):
        certificates.adopt(fields["token"].strip(), certificates.Identity(*identity))
    if fields.pop("over_ssh", False):
        # Others are likeliest to reach this machine at the address by which it was logged in to.
        host = os.environ["SSH_CONNECTION"].split()[2]
        fields["listen"] = str(Address.parse(fields["listen"])._replace(host=host))
    return fields | {k: TLS(**value) for k, value in fields.items() if k.endswith("tls") and value}


def serve_for_launcher(
    configure: Callable[..., Config], serve: Callable[[Config, Callable[[Address], None]], None]
) -> NoReturn:
    """Runs a daemon whose settings come as a line of JSON, and which ends with its parent.

    The one line of standard output is the address, once it is ready, or else why it failed.
    """
    report = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # plugins may print
    fields = unpack_settings(sys.stdin.readline() or sys.exit())
    end_with_parent()
    try:
        serve(configure(**fields), lambda address: _tell(report, address=str(address)))
    except FarhandError as error:
        _tell(report, kind=type(error).__name__, message=str(error))
        leave(1)
    leave(0)


def leave(status: int) -> NoReturn:
    """Ends a daemon at once. An orderly exit would wait for, or trip over, a running kernel."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)


def _tell(report: Any, **fields: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps({REPORT: os.getpid(), **fields}), file=report)
