"""SQL for rows that each cover an interval, from its start up to but not including its end.

Stored rows have NULL for an open end. The functions that compare intervals need a value there, so select `START` and
`END` first, and go back with `nullable_bounds_sql`.
"""

PAST = "'-infinity'::TIMESTAMPTZ"
FUTURE = "'infinity'::TIMESTAMPTZ"
START = f"coalesce(valid_from, {PAST})"
END = f"coalesce(valid_to, {FUTURE})"


def valid_at_sql(instant: str) -> str:
    """Return the condition that a stored row is valid at an instant."""
    return f"(valid_from IS NULL OR valid_from <= {instant}) AND (valid_to IS NULL OR {instant} < valid_to)"


def nullable_bounds_sql(start: str, end: str) -> str:
    """Return the select list for `valid_from` and `valid_to`, with NULL for an infinite bound."""
    return f"nullif({start}, {PAST}) AS valid_from, nullif({end}, {FUTURE}) AS valid_to"


def split_intervals_sql(rows: str, group: list[str], start: str, end: str) -> str:
    """Return a query that splits each row at every bound in its group.

    Afterwards two rows of a group either cover the same interval, or do not overlap at all:

        a [1, 5), b [3, 8)   ->   a [1, 3), a [3, 5), b [3, 5), b [5, 8)
    """
    names = ", ".join(group)
    bounds = f"SELECT DISTINCT {names}, unnest([{start}, {end}]) AS bound FROM ({rows})"
    pieces = f"SELECT *, lead(bound) OVER (PARTITION BY {names} ORDER BY bound) AS following FROM ({bounds})"
    same_group = " AND ".join(f"r.{name} = p.{name}" for name in group)
    return (
        f"SELECT r.* REPLACE (p.bound AS {start}, p.following AS {end}) FROM ({rows}) r "
        f"JOIN ({pieces}) p ON {same_group} AND r.{start} <= p.bound AND p.bound < r.{end}"
    )


def previous_end_sql(group: list[str], start: str, end: str) -> str:
    """Return a window expression for the latest end among the rows of the group that sort before this one."""
    earlier = f"ORDER BY {start}, {end} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING"
    return f"max({end}) OVER (PARTITION BY {', '.join(group)} {earlier})"


def merge_intervals_sql(rows: str, group: list[str], start: str, end: str) -> str:
    """Return a query that merges the intervals of each group which overlap or touch.

    The result has only the group's columns and the bounds:

        [1, 3), [3, 5), [4, 6), [8, 9)   ->   [1, 6), [8, 9)
    """
    names = ", ".join(group)
    follows_gap = f"coalesce({previous_end_sql(group, start, end)} < {start}, true)"
    marked = f"SELECT *, {follows_gap}::INTEGER AS begins FROM ({rows})"
    numbered = f"SELECT *, sum(begins) OVER (PARTITION BY {names} ORDER BY {start}) AS stretch FROM ({marked})"
    return f"SELECT {names}, min({start}) AS {start}, max({end}) AS {end} FROM ({numbered}) GROUP BY {names}, stretch"
