"""Compares values as a person would: across types, and floats without the noise in their last digits.

This is for unit tests, diffs and `forge verify`. Builds compare exactly.
"""

from collections.abc import Mapping

from forge_dagster.core.datatypes import FLOATS
from forge_dagster.core.quoting import equal_on, ident, idents
from forge_dagster.core.tables import WEIGHT
from forge_dagster.sql import changes
from forge_dagster.sql.engine import Engine, SqlError


def nearly_equal_sql(one: str, other: str, type_: str) -> str:
    """Return the condition that two values of a type are equal. NULL equals NULL, and floats get a tolerance."""
    exact = f"{one} IS NOT DISTINCT FROM {other}"
    if type_ not in FLOATS:
        return exact
    relative_bound = f"{changes.RELATIVE_TOLERANCE} * greatest(abs({one}), abs({other}))"
    bound = f"greatest({relative_bound}, {changes.ABSOLUTE_TOLERANCE})"
    return f"({exact} OR coalesce(isfinite({one} - {other}) AND abs({one} - {other}) <= {bound}, false))"


def comparable_text_sql(engine: Engine, value: str, own_type: str, other_type: str) -> str:
    """Return SQL for a value as text that can be compared with the text of a value of another type.

    The value is written as the other type would write it, if that type holds it without loss. So against an INTEGER,
    the DOUBLE 2.0 gives '2' and 2.4 gives '2.4'. Casting both sides to one type would round the difference away.
    """
    try:
        engine.rows(f"SELECT TRY_CAST(TRY_CAST(v AS {other_type}) AS {own_type}) FROM (SELECT NULL::{own_type} AS v)")
    except SqlError:
        return f"{value}::TEXT"
    cast = f"TRY_CAST({value} AS {other_type})"
    return f"if(TRY_CAST({cast} AS {own_type}) = {value}, {cast}::TEXT, {value}::TEXT)"


def added_and_removed_rows(engine: Engine, change: str, columns: Mapping[str, str]) -> tuple[str, str]:
    """Return queries for the rows that a change adds and removes, without pairs that differ only by float noise.

    Among rows that agree in all other columns, both sides are sorted by their floats and paired by rank.
    """
    added, removed = changes.added_rows_sql(change), changes.removed_rows_sql(change)
    floats = [name for name, type_ in columns.items() if type_ in FLOATS]
    if not floats:
        return added, removed
    others = [name for name in columns if name not in floats]
    # The weight column is gone by now, so its reserved name is free for the rank.
    rank = f"row_number() OVER (PARTITION BY {idents(others) or 'true'} ORDER BY {idents(floats)}) AS {WEIGHT}"
    ranked_added = engine.materialize(f"SELECT *, {rank} FROM ({added})")
    ranked_removed = engine.materialize(f"SELECT *, {rank} FROM ({removed})")
    are_close = (nearly_equal_sql(f"a.{ident(name)}", f"b.{ident(name)}", columns[name]) for name in floats)
    is_pair = " AND ".join([equal_on([*others, WEIGHT], "a", "b"), *are_close])

    def unpaired(rows: str, partners: str) -> str:
        return f"SELECT {idents(columns, 'a')} FROM {rows} a ANTI JOIN {partners} b ON {is_pair}"

    return unpaired(ranked_added, ranked_removed), unpaired(ranked_removed, ranked_added)
