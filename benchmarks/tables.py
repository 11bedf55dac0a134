"""Tables of results, printed as Markdown while they are measured, and read back from it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

Row = Sequence[object]


class Table(NamedTuple):
    """A title, the columns' names between bars, and rows that may be measured only when read."""

    title: str
    header: str
    rows: Iterable[Row]


def show(table: Table) -> list[dict[str, str]]:
    """Print a table, and return each row's cells by the names of their columns."""
    names, shown = table.header.split(" | "), []
    print(f"\n### {table.title}\n\n| {table.header} |\n{'|---' * len(names)}|", flush=True)
    for row in table.rows:
        shown.append(dict(zip(names, map(str, row), strict=True)))
        print(f"| {' | '.join(shown[-1].values())} |", flush=True)
    return shown


def read(markdown: str) -> Iterator[dict[str, str]]:
    """Yield the rows of all the tables in a text, as `show` returns them."""
    for table in re.findall(r"(?:^\|.*\n)+", markdown, re.MULTILINE):
        names, _, *rows = (map(str.strip, line.split("|")[1:-1]) for line in table.splitlines())
        columns = list(names)
        yield from (dict(zip(columns, cells, strict=True)) for cells in rows)
