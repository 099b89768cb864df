"""What commands write for people: logs and errors.

Names and messages may come from anyone in the cluster, so they are shown as plain text.
"""

import datetime
import enum
import json
import logging
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from farhand_core.daemon import lifetime
from farhand_core.errors import FarhandError
from farhand_core.net.addresses import Address
from farhand_core.net.tls import Encryption

log = logging.getLogger("farhand")


class LogLevel(enum.StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class LogFormat(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


def printable(text: object) -> str:
    """Returns one line, with anything that a terminal would act on written as an escape."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in str(text)
    )


def report(error: object) -> None:
    print(f"Error: {printable(error)}", file=sys.stderr)


def run_daemon(
    name: Callable[[], str],
    serve: Callable[[Callable[[Address], None]], None],
    level: LogLevel,
    format: LogFormat,
    *,
    no_auth: bool,
    tls: Encryption,
) -> NoReturn:
    """Runs `serve(ready)` with a log on standard error, and then ends the process.

    `name` is asked each time, since a worker may learn its number only from its coordinator.
    """

    def ready(address: Address) -> None:
        if no_auth:
            log.warning("anyone who can reach %s is let in, without a token", address)
        if tls is False or (no_auth and not tls):
            log.warning("traffic to %s is in clear, for anyone on the network to read", address)
        log.info("%s is listening on %s", name(), address)

    _start_logging(name, level, format)
    try:
        serve(ready)
    except FarhandError as error:
        if format is LogFormat.JSON:
            log.error("%s", error)
        else:
            report(error)
        lifetime.leave(1)
    log.info("%s has stopped", name())
    lifetime.leave(0)


def _start_logging(name: Callable[[], str], level: LogLevel, format: LogFormat) -> None:
    handler = logging.StreamHandler()
    if format is LogFormat.JSON:
        handler.setFormatter(_Json(name))
    else:
        handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(level=level.name, handlers=[handler], force=True)
    # Python would write all of these straight to standard error.
    logging.captureWarnings(True)
    sys.excepthook = lambda *error: log.critical("%s has crashed", name(), exc_info=error)
    sys.unraisablehook = lambda case: log.error("an error was ignored", exc_info=case.exc_value)
    threading.excepthook = _log_thread_crash


def _log_thread_crash(crash: threading.ExceptHookArgs) -> None:
    if crash.exc_type is not SystemExit:
        name = crash.thread and crash.thread.name
        log.error("the thread %s has crashed", name, exc_info=crash.exc_value)


class _Json(logging.Formatter):
    """Writes each record as one line of ASCII."""

    def __init__(self, daemon: Callable[[], str]) -> None:
        super().__init__()
        self._daemon = daemon

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        fields = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "daemon": self._daemon(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields)


class _OneLine(logging.Formatter):
    """Keeps a message from forging a record. A traceback follows, on indented lines."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))

    def formatException(self, ei: Any) -> str:
        lines = super().formatException(ei).split("\n")
        return "\n".join(f"    {printable(line)}" for line in lines)
