"""What commands write for people: logs and errors.

Names and messages may come from anyone in the cluster, so they are shown as plain text.
"""

import enum
import logging
import sys
from collections.abc import Callable
from typing import NoReturn

from farhand_core import lifetime
from farhand_core.addresses import Address
from farhand_core.errors import FarhandError

log = logging.getLogger("farhand")


class LogLevel(enum.StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def printable(text: object) -> str:
    """Returns one line, with anything that a terminal would act on written as an escape."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in str(text)
    )


def report(error: object) -> None:
    print(f"Error: {printable(error)}", file=sys.stderr)


def run_daemon(
    name: str,
    serve: Callable[[Callable[[Address], None]], None],
    level: LogLevel,
    *,
    no_auth: bool,
) -> NoReturn:
    """Runs `serve(ready)` with a log on standard error, and then ends the process."""

    def ready(address: Address) -> None:
        if no_auth:
            log.warning("anyone who can reach %s is let in, without a token", address)
        log.info("%s is listening on %s", name, address)

    _start_logging(level)
    try:
        serve(ready)
    except FarhandError as error:
        report(error)
        lifetime.leave(1)
    log.info("%s has stopped", name)
    lifetime.leave(0)


def _start_logging(level: LogLevel) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(level=level.name, handlers=[handler], force=True)


class _OneLine(logging.Formatter):
    """Keeps a message from forging a record. A traceback still follows on lines of its own."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))
