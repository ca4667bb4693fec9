"""The console and its tables. Text from users and devices is never read as markup."""

from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console
from rich.table import Table


def create_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # no wrapping, so that grep sees whole rows
    return console


def build_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def build_sparse_table(rows: Sequence[Mapping[str, str]]) -> Table:
    """Return a table of cells by heading, without the columns that are empty in every row."""
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    return build_table(headings, ([row[heading] or "-" for heading in headings] for row in rows))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    create_console().print(build_table(headings, rows))
