"""Checks the keys of a source's rows: whether any is repeated, and whether it is clear which row wins."""

from collections.abc import Sequence

from forge_dagster.core.errors import ErrorCode, ForgeError, Location
from forge_dagster.core.quoting import equal_on, ident, idents, literal
from forge_dagster.core.tables import TableState
from forge_dagster.ingest.notes import UNIQUE_KEY_NOTE
from forge_dagster.ingest.queries import DELIVERY
from forge_dagster.ingest.readers.cells import LINE
from forge_dagster.ingest.spec import Source
from forge_dagster.sql.engine import Engine


def is_known_unique(raw: TableState, key: Sequence[str]) -> bool:
    """Return whether the raw step has found that no two rows of its table have the same values in these columns."""
    return raw.notes.get(UNIQUE_KEY_NOTE) == list(key)


def has_repeated_keys(engine: Engine, rows: str, key: Sequence[str]) -> bool:
    """Return whether two rows of a query have the same key.

    Exports are often sorted by their key. If each is greater than the one before, none can be repeated. That test needs
    no memory, costs a tenth of grouping the rows, and stops at the first row that is out of order.
    """
    pairs = [f"{ident(name)} AS this{n}, lag({ident(name)}) OVER () AS previous{n}" for n, name in enumerate(key)]
    is_greater = "false"
    for n in reversed(range(len(key))):
        is_greater = f"this{n} > previous{n} OR (this{n} = previous{n} AND ({is_greater}))"
    neighbours = f"SELECT {', '.join(pairs)}, lag(true) OVER () AS has_previous FROM ({rows})"
    if not engine.exists(f"FROM ({neighbours}) WHERE has_previous AND ({is_greater}) IS NOT TRUE"):
        return False
    return engine.exists(_repeated_keys_sql(rows, key))


def _repeated_keys_sql(rows: str, key: Sequence[str]) -> str:
    return f"SELECT {idents(key)} FROM ({rows}) GROUP BY ALL HAVING count(*) > 1"


def validate_no_ties(
    engine: Engine, source: Source, rows: str, columns: Sequence[str], label: str, *, hide_keys: bool
) -> None:
    """Raise if two raw rows of one file have the same key but other values, and `order_by` does not say which wins."""
    key, order_by = (*source.key, DELIVERY), source.order_by
    repeated_keys = engine.materialize(_repeated_keys_sql(rows, key))
    rivals = f"SELECT r.* FROM ({rows}) r SEMI JOIN {repeated_keys} k ON {equal_on(key, 'r', 'k')}"
    if order_by:
        greatest_first = ", ".join(f"{ident(name)} DESC NULLS LAST" for name in order_by)
        rivals = f"FROM ({rivals}) QUALIFY rank() OVER (PARTITION BY {idents(key)} ORDER BY {greatest_first}) = 1"
    distinct_rivals = f"SELECT {idents(columns)}, {DELIVERY}, min({LINE}) AS {LINE} FROM ({rivals}) GROUP BY ALL"
    key_parts = ", ".join(f"{literal(name + ' = ')} || coalesce({ident(name)}::TEXT, 'NULL')" for name in source.key)
    first_tie = engine.rows(
        f"SELECT min({LINE}, 2), concat_ws(', ', {key_parts}) FROM ({distinct_rivals}) "
        f"GROUP BY {idents(key)} HAVING count(*) > 1 ORDER BY 1 LIMIT 1"
    )
    if not first_tie:
        return
    [((first_line, second_line), key_text)] = first_tie
    shown_key = "a key" if hide_keys else f"the key {key_text}"
    hint = "Say which wins with order_by: a column, or _line for the last."
    if order_by:
        hint = "Add _line to order_by."
    raise ForgeError(
        f"This row has {shown_key} like line {first_line}, but other values.",
        Location(label, second_line),
        hint,
        code=ErrorCode.DELIVERY_REFUSED,
        fields={"other_line": first_line},
    )
