"""The `farhand` command."""

import io
import sys
from typing import Annotated, NoReturn

import typer

from farhand._cli import daemons, drain, forget, health, keys, run, sessions, status, up
from farhand._cli.groups import spread
from farhand_core.daemon.console import report
from farhand_core.errors import FarhandError
from farhand_core.net import versions

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they can show local variables, and one of those is the token
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    *(up.up, run.run, daemons.worker, daemons.coordinator),
    *(status.status, sessions.sessions, health.health, drain.drain, forget.forget),
    *(keys.authority, keys.view_key),
):
    app.command(context_settings=run.SETTINGS if command is run.run else None)(spread(command))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"farhand {versions.OWN.release}")
        raise typer.Exit


@app.callback()
def _farhand(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Farhand is NumPy on other machines. These commands start a cluster and look at it.

    \b
    Example:
      farhand up --workers 2
      farhand status
    """


def main() -> NoReturn:
    # Names, paths and errors may hold any character. Standard error escapes them as it is.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="farhand")
    except FarhandError as error:
        report(error)
        sys.exit(1)
    sys.exit(0)
