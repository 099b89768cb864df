"""Tables for a terminal. Their cells may come from anyone in the cluster."""

from collections.abc import Collection, Iterable, Sequence


def print_table(
    headings: Sequence[str],
    figures: Collection[str],
    rows: Iterable[Sequence[str | tuple[str, str]]],
) -> None:
    """A cell is text that is `printable` line by line, with or without a colour."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right" if heading in figures else "left")
    for row in rows:
        table.add_row(*(Text.assemble(cell or "-") for cell in row))
    # Wider than any table, since a name that is cut or folded can't be copied or searched for.
    Console(width=10_000, highlight=False).print(table)
