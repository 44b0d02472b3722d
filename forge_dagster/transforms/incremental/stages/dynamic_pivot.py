"""Splits a PIVOT whose columns come from the data into its groups, which can be stored, and their spreading.

    before:  PIVOT sales ON year USING sum(amount) GROUP BY city
    below:   SELECT city, year AS _stage_key0, sum(amount) AS _stage_total0 FROM sales GROUP BY 1, 2
    above:   PIVOT <stage> ON _stage_key0 USING any_value(_stage_total0) GROUP BY city

DuckDB has no syntax tree for such a statement, so its clauses are found by their keywords. That is done only where the
PIVOT is the whole query, after its WITH.
"""

from collections.abc import Sequence
from typing import NamedTuple

from forge_dagster.core.quoting import ident, idents
from forge_dagster.sql.binding import column_path, name_parts
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.text import tokens
from forge_dagster.sql.tree import Tree, function_name, parse
from forge_dagster.transforms.incremental.pivots import COUNTS, NULL_WHEN_EMPTY

_CLAUSES = ("pivot", "on", "using", "group", "order")
_DEPTH_CHANGES = {"(": 1, "[": 1, "{": 1, "case": 1, ")": -1, "]": -1, "}": -1, "end": -1}


class PivotSplit(NamedTuple):
    below: str
    #: What follows `PIVOT <stage>`.
    above: str


def split_dynamic_pivot(engine: Engine, query: str) -> PivotSplit | None:
    """Return None unless the query is such a PIVOT. Its inputs must be bound in the engine."""
    if (clauses := _clauses(query)) is None:
        return None
    prefix, source, using = clauses[""], clauses["pivot"], clauses.get("using", "count(*)")
    entries = [_split(entry, ["in"]) for entry in _list_items(clauses["on"])]
    spread_by = [entry[0][1] for entry in entries]
    calls, keys = _select_list(engine, using), _select_list(engine, ", ".join(spread_by))
    if not calls or not keys or not all(function_name(call) in COUNTS | NULL_WHEN_EMPTY for call in calls):
        return None
    if "group" in clauses:
        groups = [".".join(column_path(item)) for item in _select_list(engine, clauses["group"])]
    else:
        named = name_parts([*calls, *keys])
        groups = [name for name in engine.columns(f"{prefix} SELECT * FROM {source}") if name.lower() not in named]

    key_names = [f"_stage_key{index}" for index in range(len(keys))]
    total_names = [f"_stage_total{index}" for index in range(len(calls))]
    items = ", ".join([*map(ident, groups), *spread_by, using])
    positions = ", ".join(str(index + 1) for index in range(len(groups) + len(keys)))
    below = f"{prefix} SELECT {items} FROM {source} GROUP BY {positions}"

    names = [name for name, _ in engine.describe(below)][-len(calls) :]
    cells = [
        _cell_sql(call, total) + (f" AS {ident(name)}" if call["alias"] or len(calls) > 1 else "")
        for call, total, name in zip(calls, total_names, names, strict=True)
    ]
    on = [
        " IN ".join([key, *(values for _, values in entry[1:])]) for key, entry in zip(key_names, entries, strict=True)
    ]
    above = f"stage({idents([*groups, *key_names, *total_names])}) ON {', '.join(on)} USING {', '.join(cells)}"
    if groups:
        above += f" GROUP BY {idents(groups)}"
    return PivotSplit(below, f"{above} ORDER BY {clauses['order']}" if "order" in clauses else above)


def _clauses(query: str) -> dict[str, str] | None:
    """Return the text after each keyword of a PIVOT statement, and under "" its WITH clause."""
    parts = _split(query, [*_CLAUSES, "select", "from", "limit", "offset", "union", "except", "intersect"])
    keywords = [keyword for keyword, _ in parts[1:]]
    if keywords[:2] != ["pivot", "on"] or keywords != [keyword for keyword in _CLAUSES if keyword in keywords]:
        return None
    if any(token in ("select", "from") for _, text in parts[2:] for _, token in tokens(text)):
        return None
    return {keyword: _split(text, ["by"])[-1][1] if keyword in ("group", "order") else text for keyword, text in parts}


def _list_items(text: str) -> list[str]:
    return [item for _, item in _split(text, [","]) if item.strip()]


def _split(text: str, separators: Sequence[str]) -> list[tuple[str, str]]:
    """Cut SQL at the separators that are outside of brackets. Return each piece with the separator before it."""
    content, depth = text.encode(), 0
    pieces, separator, start = [], "", 0
    for offset, token in tokens(text):
        depth += _DEPTH_CHANGES.get(token, 0)
        if depth == 0 and token in separators:
            pieces.append((separator, content[start:offset]))
            separator, start = token, offset + len(token)
    # A piece may end in a comment, which must not swallow what is put after it.
    return [(separator, piece.decode() + "\n") for separator, piece in (*pieces, (separator, content[start:]))]


def _select_list(engine: Engine, items: str) -> list[Tree]:
    query = parse(engine, f"SELECT {items}")
    return query["select_list"] if query else []


def _cell_sql(call: Tree, total: str) -> str:
    return f"coalesce(any_value({total}), 0)" if function_name(call) in COUNTS else f"any_value({total})"
