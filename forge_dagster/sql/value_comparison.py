"""Compares values as a person would: whatever their types, and floats without the noise in their last digits."""

from collections.abc import Mapping

from forge_dagster.core.datatypes import FLOATS
from forge_dagster.core.quoting import ident, idents, same
from forge_dagster.core.tables import WEIGHT
from forge_dagster.sql import changes
from forge_dagster.sql.engine import Engine, SqlError


def nearly_equal_sql(one: str, other: str, type_: str) -> str:
    exact = f"{one} IS NOT DISTINCT FROM {other}"
    if type_ not in FLOATS:
        return exact
    bound = f"greatest({changes.RELATIVE_TOLERANCE} * greatest(abs({one}), abs({other})), {changes.ABSOLUTE_TOLERANCE})"
    return f"({exact} OR coalesce(isfinite({one} - {other}) AND abs({one} - {other}) <= {bound}, false))"


def comparable_text_sql(engine: Engine, value: str, own: str, other: str) -> str:
    """A value as the type `other` writes it, if that holds it without loss, and else as its own type does.

    Casting both sides to one type would round a difference away.
    """
    cast = f"TRY_CAST({value} AS {other})"
    try:
        engine.rows(f"SELECT TRY_CAST(TRY_CAST(v AS {other}) AS {own}) FROM (SELECT NULL::{own} AS v)")
    except SqlError:
        return f"{value}::TEXT"
    return f"if(TRY_CAST({cast} AS {own}) = {value}, {cast}::TEXT, {value}::TEXT)"


def added_and_removed_rows(engine: Engine, change: str, columns: Mapping[str, str]) -> tuple[str, str]:
    """The added and the removed rows of a change, without pairs that differ only in their floats' last digits."""
    sides = changes.added_rows_sql(change), changes.removed_rows_sql(change)
    floats = [name for name, type_ in columns.items() if type_ in FLOATS]
    if not floats:
        return sides
    others = [name for name in columns if name not in floats]
    rank = f"row_number() OVER (PARTITION BY {idents(others) or 'true'} ORDER BY {idents(floats)}) AS {WEIGHT}"
    one, two = (engine.materialize(f"SELECT *, {rank} FROM ({rows})") for rows in sides)
    close = (nearly_equal_sql(f"a.{ident(name)}", f"b.{ident(name)}", columns[name]) for name in floats)
    match = " AND ".join([same([*others, WEIGHT], "a", "b"), *close])
    left, right = (
        f"SELECT {idents(columns, 'a')} FROM {x} a ANTI JOIN {y} b ON {match}" for x, y in ((one, two), (two, one))
    )
    return left, right
