"""Generates SQL for changes: differences between two sets of rows.

A change is a query whose rows have an extra weight column. A positive weight says how many copies of the row were
added, and a negative one how many were removed. An update is a removal and an addition:

    id  city    _forge_weight
    7   Bonn    -1
    7   Berlin   1

Changes add up, so the change across several builds is the sum of their changes. A *net* change holds each row once.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from forge_dagster.core.datatypes import FLOATS, is_number
from forge_dagster.core.quoting import idents
from forge_dagster.core.tables import WEIGHT, TableState
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.lookalikes import discriminators

#: A sum of floats depends on the order of its terms. Tests and `verify` take floats as equal within these bounds.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-9, 1e-12


def weighted_sql(rows: str, weight: int) -> str:
    """Turn a query into a change in which every row has the same weight."""
    return f"SELECT *, {weight}::BIGINT AS {WEIGHT} FROM ({rows})"


def net_sql(changes: Iterable[str], columns: Mapping[str, str]) -> str:
    """Add up changes that have these columns, in this order. The result has each row once, and none with weight 0.

        FROM (SELECT id, city, sum(weight) AS weight FROM (a UNION ALL b) GROUP BY id, city) WHERE weight <> 0

    Only identical rows cancel out. A change from 30 days to the equal 1 month stays a change: see `lookalikes`.
    """
    union = " UNION ALL ".join(f"FROM ({change})" for change in changes)
    groups = ", ".join([idents(columns), *discriminators(columns)])
    totals = f"SELECT {idents(columns)}, sum({WEIGHT})::BIGINT AS {WEIGHT} FROM ({union}) GROUP BY {groups}"
    return f"FROM ({totals}) WHERE {WEIGHT} <> 0"


def difference_sql(old: str, new: str, columns: Mapping[str, str]) -> str:
    """Return the net change that turns the rows of the query `old` into those of `new`."""
    return net_sql([weighted_sql(new, 1), weighted_sql(old, -1)], columns)


def added_rows_sql(change: str) -> str:
    """Return the rows that a change adds, without the weight column. A row with weight 3 comes three times."""
    return _repeat_rows_sql(change, WEIGHT)


def removed_rows_sql(change: str) -> str:
    """Return the rows that a change removes, without the weight column. A row with weight -3 comes three times."""
    return _repeat_rows_sql(change, f"-{WEIGHT}")


def _repeat_rows_sql(change: str, copies: str) -> str:
    repeated = f"SELECT * REPLACE (unnest(range({copies})) AS {WEIGHT}) FROM ({change}) WHERE {copies} > 1"
    return f"SELECT * EXCLUDE ({WEIGHT}) FROM (FROM ({change}) WHERE {copies} = 1 UNION ALL {repeated})"


def between_states(engine: Engine, old: TableState, later: Sequence[TableState | None], new: TableState) -> str:
    """Return a query for the net change from one state of a table to another with the same columns.

    It adds up the changes that the states in between have recorded. Where those do not lead from `old` to `new`, as
    after a full build, it compares the rows of the files that the two states do not share.

    Args:
        later: The table's states since `old`, oldest first.
    """
    version, recorded = old.version, []
    for state in later:
        if version != new.version and state and state.change and state.change.since == version:
            version = state.version
            recorded.append(engine.scan_change(state.change))
    if version != new.version or not recorded:
        change = _compare_unshared_files_sql(engine, old, new)
    elif len(recorded) > 1:
        change = net_sql(recorded, new.columns)
    else:
        return recorded[0]
    return f"FROM {engine.materialize(change)}"


def _compare_unshared_files_sql(engine: Engine, old: TableState, new: TableState) -> str:
    # A file counts as shared if it has the same number of deleted rows in both states. These are the same rows only if
    # one state descends from the other, which need not be so after a rollback.
    one_descends = set(old.deletes) <= set(new.deletes) or set(new.deletes) <= set(old.deletes)
    shared = {file for file in set(old.files) & set(new.files) if one_descends or not file.deleted}

    def scan_unshared(state: TableState) -> str:
        return engine.scan(replace(state, files=tuple(file for file in state.files if file not in shared)))

    return difference_sql(scan_unshared(old), scan_unshared(new), new.columns)


def have_same_rows(engine: Engine, one: TableState, other: TableState) -> bool:
    """Return whether two states hold exactly the same rows, in any order.

    Sums of hashes rule out most differences cheaply. If they agree, the rows are compared.
    """
    if one.rows != other.rows or not one.has_columns(other.columns):
        return False
    if _have_other_bounds(one, other):
        return False
    scans = engine.scan(one), engine.scan(other)
    first, second = (engine.value(f"SELECT sum(hash({idents(one.columns)})) FROM ({scan})") for scan in scans)
    return first == second and not engine.exists(difference_sql(scans[0], scans[1], one.columns))


def _have_other_bounds(one: TableState, other: TableState) -> bool:
    """Return whether the statistics show that a column of numbers differs between two states of one file each."""
    if one.fields != other.fields or any(len(state.files) != 1 or state.deletes for state in (one, other)):
        return False
    numbers = (field for field in one.fields if is_number(field.type) and field.type not in FLOATS)
    pairs = ((one.files[0].stats_of(field), other.files[0].stats_of(field)) for field in numbers)
    return any(first and second and None not in (*first, *second) and first != second for first, second in pairs)
