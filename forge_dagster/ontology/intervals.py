"""SQL over rows that hold from one bound up to, but not at, another."""

PAST, FUTURE = "'-infinity'::TIMESTAMPTZ", "'infinity'::TIMESTAMPTZ"
#: Stored rows leave an open end NULL. `cut` and `joined` need these in its place.
START, END = f"coalesce(valid_from, {PAST})", f"coalesce(valid_to, {FUTURE})"


def valid_at_sql(instant: str) -> str:
    return f"(valid_from IS NULL OR valid_from <= {instant}) AND (valid_to IS NULL OR {instant} < valid_to)"


def nullable_bounds_sql(start: str, end: str) -> str:
    return f"nullif({start}, {PAST}) AS valid_from, nullif({end}, {FUTURE}) AS valid_to"


def split_intervals_sql(rows: str, group: list[str], start: str, end: str) -> str:
    """The rows in pieces, so that two of one group hold either for the same time or never together."""
    names = ", ".join(group)
    bounds = f"SELECT DISTINCT {names}, unnest([{start}, {end}]) AS bound FROM ({rows})"
    pieces = f"SELECT *, lead(bound) OVER (PARTITION BY {names} ORDER BY bound) AS following FROM ({bounds})"
    same = " AND ".join(f"r.{name} = p.{name}" for name in group)
    return (
        f"SELECT r.* REPLACE (p.bound AS {start}, p.following AS {end}) FROM ({rows}) r "
        f"JOIN ({pieces}) p ON {same} AND r.{start} <= p.bound AND p.bound < r.{end}"
    )


def previous_end_sql(group: list[str], start: str, end: str) -> str:
    """The latest end among the rows of the group that come before this one."""
    earlier = f"ORDER BY {start}, {end} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING"
    return f"max({end}) OVER (PARTITION BY {', '.join(group)} {earlier})"


def merge_intervals_sql(rows: str, group: list[str], start: str, end: str) -> str:
    """One row for each unbroken stretch that the rows of a group cover."""
    names = ", ".join(group)
    marked = (
        f"SELECT *, coalesce({previous_end_sql(group, start, end)} < {start}, true)::INTEGER AS begins FROM ({rows})"
    )
    numbered = f"SELECT *, sum(begins) OVER (PARTITION BY {names} ORDER BY {start}) AS stretch FROM ({marked})"
    return f"SELECT {names}, min({start}) AS {start}, max({end}) AS {end} FROM ({numbered}) GROUP BY {names}, stretch"
