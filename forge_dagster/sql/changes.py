"""Differences between sets of rows. A change is rows with a weight: copies added, or if negative, removed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from forge_dagster.core.quoting import idents
from forge_dagster.core.tables import WEIGHT, TableState
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.lookalikes import discriminators

#: A sum of floats depends on the order of its terms. Tests and `verify` take floats as equal within these bounds.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-9, 1e-12


def weighted_sql(rows: str, weight: int) -> str:
    return f"SELECT *, {weight}::BIGINT AS {WEIGHT} FROM ({rows})"


def net_sql(changes: Iterable[str], columns: Mapping[str, str]) -> str:
    """The sum of changes that have these columns, in this order: each row once, and none with weight 0.

    Only identical rows cancel out. A change from 30 days to the equal 1 month stays a change.
    """
    parts = " UNION ALL ".join(f"FROM ({change})" for change in changes)
    groups = ", ".join([idents(columns), *discriminators(columns)])
    total = f"SELECT {idents(columns)}, sum({WEIGHT})::BIGINT AS {WEIGHT} FROM ({parts}) GROUP BY {groups}"
    return f"FROM ({total}) WHERE {WEIGHT} <> 0"


def difference_sql(old: str, new: str, columns: Mapping[str, str]) -> str:
    return net_sql([weighted_sql(new, 1), weighted_sql(old, -1)], columns)


def added_rows_sql(change: str) -> str:
    return _copies(change, WEIGHT)


def removed_rows_sql(change: str) -> str:
    return _copies(change, f"-{WEIGHT}")


def _copies(change: str, number: str) -> str:
    many = f"SELECT * REPLACE (unnest(range({number})) AS {WEIGHT}) FROM ({change}) WHERE {number} > 1"
    return f"SELECT * EXCLUDE ({WEIGHT}) FROM (FROM ({change}) WHERE {number} = 1 UNION ALL {many})"


def between_states(engine: Engine, old: TableState, later: Sequence[TableState | None], new: TableState) -> str:
    """The net change from one state to another with the same columns. `later` holds the states since the first.

    It adds up their recorded changes. If one was rebuilt in full, it compares the files that the two do not share.
    """
    version, recorded = old.version, []
    for state in later:
        if version != new.version and state and state.change and state.change.since == version:
            version = state.version
            recorded.append(engine.scan_change(state.change))
    if version == new.version and recorded:
        return recorded[0] if len(recorded) == 1 else f"FROM {engine.materialize(net_sql(recorded, new.columns))}"
    # After a rollback neither state need come from the other, and equal counts of deleted rows then mean nothing.
    in_line = set(old.deletes) <= set(new.deletes) or set(new.deletes) <= set(old.deletes)
    shared = {file for file in set(old.files) & set(new.files) if in_line or not file.deleted}
    before, after = (replace(state, files=tuple(f for f in state.files if f not in shared)) for state in (old, new))
    return f"FROM {engine.materialize(difference_sql(engine.scan(before), engine.scan(after), new.columns))}"


def have_same_rows(engine: Engine, one: TableState, other: TableState) -> bool:
    """Exact. Checksums only spare the comparison where they differ."""
    if one.rows != other.rows or not one.has_columns(other.columns):
        return False
    scans = engine.scan(one), engine.scan(other)
    first, second = (engine.value(f"SELECT sum(hash({idents(one.columns)})) FROM ({scan})") for scan in scans)
    return first == second and not engine.exists(difference_sql(scans[0], scans[1], one.columns))
