"""Applies an expression to each column of a file, in SQL that stays short however many columns there are.

DuckDB takes some milliseconds to plan each conversion, mostly to compile its regular expressions. So many columns that
need the same expression are put into a list, and share one copy of it:

    SELECT alike[1], alike[2], ... FROM (SELECT *, list_transform([c0, c1, ...], lambda cell: f(cell)) AS alike ...)
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from forge_dagster.ingest.readers.cells import FileColumn

#: A list makes each value a little slower, so fewer columns keep an expression each.
MIN_ALIKE_COLUMNS = 12


def for_each_column(
    rows: str, columns: Sequence[FileColumn], expression: Callable[[FileColumn], str]
) -> tuple[str, list[str]]:
    """Return the query `rows` with some helper columns, and SQL on it for each column's value of the expression."""
    alike = defaultdict(list)
    for column in columns:
        alike[column.cell_type, expression(replace(column, cell="cell"))].append(column)

    lists: list[str] = []
    values: dict[FileColumn, str] = {}
    for (_, shared), members in alike.items():
        if len(members) < MIN_ALIKE_COLUMNS or shared == "cell":
            values |= {column: expression(column) for column in members}
            continue
        name, cells = f"_forge_alike{len(lists)}", ", ".join(column.cell for column in members)
        lists.append(f"list_transform([{cells}], lambda cell: {shared}) AS {name}")
        values |= {column: f"{name}[{position}]" for position, column in enumerate(members, 1)}
    if lists:
        rows = f"SELECT *, {', '.join(lists)} FROM ({rows})"
    return rows, [values[column] for column in columns]
