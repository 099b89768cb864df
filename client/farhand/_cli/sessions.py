"""`farhand sessions`."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from farhand._cli import flags
from farhand._cli.flags import flag
from farhand._cli.groups import Connection
from farhand._cli.tables import print_table
from farhand._cli.tenants import Holdings, Workers
from farhand_core.daemon.console import printable
from farhand_core.errors import NotFoundError, UnavailableError
from farhand_core.memory.sizes import format_size
from farhand_protos.v1.sharing_pb2 import Removal

JSON_VERSION = 1

_FIGURES = ("WORKERS", "MEMORY", "CPU", "AGE")


def sessions(
    cluster: flags.Cluster = None,
    # These two have no variables, with which a mere listing would destroy something.
    end: Annotated[
        list[str] | None,
        typer.Option("--end", metavar="ID", help="End this session, and free its tensors."),
    ] = None,
    delete: Annotated[
        list[str] | None,
        typer.Option(
            "--delete", metavar="NAME", help="Delete published data or a shared variable."
        ),
    ] = None,
    as_json: Annotated[bool, flag("json", None, "Print JSON instead of tables.")] = False,
    *,
    connection: Connection,
) -> None:
    """Show who holds what: sessions, published data and shared variables. Or free some of it.

    \b
    Example:
      farhand sessions head:7470
      farhand sessions head:7470 --end 3f9c01ab --delete embeddings
    """
    with connection.dial(where := connection.locate(cluster)) as dialer:
        workers = Workers(where, dialer, connection.timeout)
        for id in end or ():
            _remove(workers, Removal(session=id), f"the session {id!r}")
        for name in delete or ():
            _remove(workers, Removal(name=name, variables=True), f"the name {name!r}")
        if as_json:
            print(json.dumps({"version": JSON_VERSION, **dataclasses.asdict(workers.holdings())}))
        elif end or delete:
            print(*(printable(f"{x} is gone") for x in [*(end or ()), *(delete or ())]), sep="\n")
        else:
            _show(workers.holdings())


def _remove(workers: Workers, removal: Removal, what: str) -> None:
    was_found, silent = workers.remove(removal)
    if silent:
        task, why = next(iter(silent.items()))
        raise UnavailableError(
            f"{what} may still be on {task}, though on none that answered: {why}"
        )
    if not was_found:
        raise NotFoundError(f"no worker has {what}; `farhand sessions` lists what they have")


def _show(holdings: Holdings) -> None:
    rows = [
        (
            *(x.id, x.user, f"{x.program}[{x.pid}]", x.host),
            "connected" if x.connected else "disconnected",
            *(len(x.tasks), format_size(x.memory_bytes)),
            *(_duration(x.cpu_seconds), _duration(x.age_seconds)),
        )
        for x in holdings.sessions
    ]
    if rows:
        _print_table(("SESSION", "USER", "PROGRAM", "HOST", "STATE", *_FIGURES), rows)
    else:
        print("There are no sessions.")
    if holdings.names:
        print()
        _print_table(
            ("NAME", "KIND", "USER", "PROGRAM", "HOST", "WORKERS", "MEMORY", "AGE"),
            [
                (
                    *(x.name, x.kind, x.user, x.program, x.host, len(x.tasks)),
                    *(format_size(x.memory_bytes), _duration(x.age_seconds)),
                )
                for x in holdings.names
            ],
        )
    if holdings.errors:
        print("", *(printable(f"{task}: {why}") for task, why in holdings.errors.items()), sep="\n")


def _print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print_table(headings, _FIGURES, [[*map(printable, row)] for row in rows])


def _duration(seconds: float) -> str:
    for unit, length in ("d", 86_400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.1f} s"
