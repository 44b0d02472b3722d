"""Compares values as a person would: whatever their types, and floats without the noise in their last digits."""

from collections.abc import Mapping

from forge_dagster.datatypes import FLOATS
from forge_dagster.engine import changes
from forge_dagster.engine.session import Engine, SqlError
from forge_dagster.quoting import ident, idents, same
from forge_dagster.tables import WEIGHT


def equal(one: str, other: str, type_: str) -> str:
    exact = f"{one} IS NOT DISTINCT FROM {other}"
    if type_ not in FLOATS:
        return exact
    bound = f"greatest({changes.TOLERANCE} * greatest(abs({one}), abs({other})), {changes.NEAR_ZERO})"
    return f"({exact} OR coalesce(isfinite({one} - {other}) AND abs({one} - {other}) <= {bound}, false))"


def as_text_of(engine: Engine, value: str, own: str, other: str) -> str:
    """A value as the type `other` writes it, if that holds it without loss, and else as its own type does.

    Casting both sides to one type would round a difference away.
    """
    cast = f"TRY_CAST({value} AS {other})"
    try:
        engine.rows(f"SELECT TRY_CAST(TRY_CAST(v AS {other}) AS {own}) FROM (SELECT NULL::{own} AS v)")
    except SqlError:
        return f"{value}::TEXT"
    return f"if(TRY_CAST({cast} AS {own}) = {value}, {cast}::TEXT, {value}::TEXT)"


def unmatched(engine: Engine, change: str, columns: Mapping[str, str]) -> tuple[str, str]:
    """The added and the removed rows of a change, without pairs that differ only in their floats' last digits."""
    sides = changes.added(change), changes.removed(change)
    floats = [name for name, type_ in columns.items() if type_ in FLOATS]
    if not floats:
        return sides
    others = [name for name in columns if name not in floats]
    rank = f"row_number() OVER (PARTITION BY {idents(others) or 'true'} ORDER BY {idents(floats)}) AS {WEIGHT}"
    one, two = (engine.table(f"SELECT *, {rank} FROM ({rows})") for rows in sides)
    close = (equal(f"a.{ident(name)}", f"b.{ident(name)}", columns[name]) for name in floats)
    match = " AND ".join([same([*others, WEIGHT], "a", "b"), *close])
    left, right = (
        f"SELECT {idents(columns, 'a')} FROM {x} a ANTI JOIN {y} b ON {match}" for x, y in ((one, two), (two, one))
    )
    return left, right
