"""Finds the columns of a file that write numbers as ledgers do, and the currency of each.

Few files have any, so they are only looked for once a file's plain conversion has failed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ColumnError, Location
from forge_dagster.ingest.readers.cells import LINE, FileColumn
from forge_dagster.sql.casts import amounts
from forge_dagster.sql.casts.values import trimmed_cell_sql
from forge_dagster.sql.engine import Engine

TWO_CURRENCIES_HINT = "Declare the column as text, and split it into currency and amount in a transform."


@dataclass(frozen=True)
class AmountColumn:
    column: FileColumn
    #: None if its amounts have only brackets or a minus at their end.
    currency: str | None


def find_amounts(
    engine: Engine, rows: str, columns: Sequence[FileColumn], settings: ReadSettings, label: str
) -> list[AmountColumn]:
    """Return those of some text columns that hold such amounts. Raise if one has two currencies."""
    if not columns:
        return []
    listed = ", ".join(column.cell for column in columns)
    cells = f"SELECT {LINE}, unnest([{listed}]) AS cell, unnest(range({len(columns)})) AS position FROM ({rows})"
    texts = f"SELECT {LINE}, position, {trimmed_cell_sql('cell', TEXT, settings)} AS v FROM ({cells})"
    firsts = engine.rows(
        f"SELECT min({LINE}), position, {amounts.currency_of('v')} FROM ({texts}) WHERE {amounts.is_amount('v')} "
        "GROUP BY ALL ORDER BY ALL"
    )
    currencies: dict[int, str] = {}
    for line, position, written in firsts:
        currency, earlier = amounts.currency_code(written), currencies.get(position)
        if currency and earlier and currency != earlier:
            name = columns[position].name
            message = f'Column "{name}" has an amount in {currency} here, and one in {earlier} above.'
            raise ColumnError(
                name, message, Location(label, line), TWO_CURRENCIES_HINT, f'Column "{name}" has two currencies.'
            )
        currencies[position] = currency or earlier or ""
    return [AmountColumn(columns[position], currency or None) for position, currency in sorted(currencies.items())]
