"""Logs and errors. Names and messages come from other people, so they are shown as plain text."""

import enum
import logging
import sys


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


def start_logging(level: LogLevel) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(level=level.name, handlers=[handler], force=True)


class _OneLine(logging.Formatter):
    """Keeps a message from forging a record. A traceback still follows on lines of its own."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))
