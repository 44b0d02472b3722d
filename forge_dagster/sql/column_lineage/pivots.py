"""The columns of PIVOT and UNPIVOT."""

from collections.abc import Callable
from itertools import product

from forge_dagster.sql import nodes
from forge_dagster.sql.column_lineage.relations import (
    OutputColumn,
    Pivot,
    Relation,
    Select,
    Use,
    as_uncertain,
    used_for,
    uses_of,
)
from forge_dagster.sql.column_lineage.scope import Scope
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.tree import Tree, arguments, function_name


def _text(value: str) -> Tree:
    return {**nodes.one(), "literal": {"kind": "STRING", "text": value}}


def _is_open(pivot: Tree) -> bool:
    """`Statement` lists the empty text where the values come from the data."""
    return [each["star_expr"].get("literal") for each in pivot["entries"]] in ([], [_text("")["literal"]])


def list_values(engine: Engine, node: Tree, as_sql: Callable[[Tree], str]) -> None:
    """Write the values that a PIVOT takes from the data into its tree."""
    for pivot in node["pivots"]:
        if not node["unpivot_names"] and pivot["entries"] and _is_open(pivot):
            given = as_sql(nodes.select(pivot["pivot_expressions"], node["source"]))
            values = engine.rows(f"SELECT DISTINCT v::TEXT FROM ({given}) t(v) WHERE v IS NOT NULL ORDER BY 1")
            pivot["entries"] = [{**pivot["entries"][0], "star_expr": _text(value)} for (value,) in values]


def turned(node: Tree, source: Select, scope: Scope, names_of: Callable[[Relation], list[str] | None]) -> Pivot:
    turn = Pivot(nodes.select([nodes.star()], {**node, "alias": "", "column_name_alias": []}), source.ctes, source)
    turn.rows.uses.append(Use(source.rows))
    (_unpivot if node["unpivot_names"] else _pivot)(turn, node, scope)
    names = None if turn.rest else names_of(turn)
    if names and len(names) == len(turn.outputs):
        for output, name in zip(turn.outputs, names, strict=True):
            output.name = name
    return turn


def _parts(entry: Tree) -> list[Tree]:
    return arguments(entry) if function_name(entry) == "row" else [entry]


def _keep(turn: Pivot, outputs: list[OutputColumn]) -> None:
    turn.kept = outputs
    for output in outputs:
        turn.add(output.name, [Use(output)])


def _unused(source: Select, uses: list[Use]) -> list[OutputColumn]:
    used = {use.output for use in uses}
    return [output for output in source.outputs if not any(use.output in used for use in output.uses)]


def _pivot(turn: Pivot, node: Tree, scope: Scope) -> None:
    source, pivots = turn.source, node["pivots"]
    spread = used_for("filter", (use for each in pivots for on in each["pivot_expressions"] for use in scope.uses(on)))
    aggregates = [scope.uses(each) + spread for each in node["aggregates"]] or [spread]
    listed = [output for name in node["groups"] for output in source.named(name)]
    _keep(turn, listed if node["groups"] else _unused(source, [use for uses in aggregates for use in uses]))
    for name in (name for name in node["groups"] if not source.named(name)):
        turn.add(name, source.column(name))
    unknown = None if node["groups"] else source.rest
    turn.rows.uses += used_for("group", uses_of(turn.outputs) + (source.everything() if unknown else []))
    if unknown or any(map(_is_open, pivots)):
        suffixes = [f"_{each['alias']}".lower() for each in node["aggregates"]] or ["_"]

        def rest(name: str) -> list[Use]:
            fitting = [uses for uses, suffix in zip(aggregates, suffixes, strict=True) if name.lower().endswith(suffix)]
            found = [use for uses in fitting or aggregates for use in uses]
            return (
                as_uncertain(found + (unknown(name) if unknown else []))
                if unknown or (fitting or aggregates)[1:]
                else found
            )

        turn.rest = rest
        return
    for entries in product(*(each["entries"] for each in pivots)):
        conditions = [
            nodes.not_distinct(on, nodes.named(value, ""))
            for pivot, entry in zip(pivots, entries, strict=True)
            for on, value in zip(pivot["pivot_expressions"], _parts(entry["star_expr"]), strict=False)
        ]
        for uses in aggregates:
            turn.cells[turn.add(None, uses)] = conditions


def _unpivot(turn: Pivot, node: Tree, scope: Scope) -> None:
    [pivot], values = node["pivots"], node["unpivot_names"]
    entries = [entry["star_expr"] for entry in pivot["entries"]]
    everything = [use for entry in entries for use in scope.uses(entry)]
    _keep(turn, _unused(turn.source, everything))
    for name in pivot["unpivot_names"]:
        turn.add(name)
    for place, name in enumerate(values):
        parts = (_parts(entry)[place] if len(_parts(entry)) == len(values) else entry for entry in entries)
        turn.add(name, (use for part in parts for use in scope.uses(part)))
    turn.rest = turn.source.rest
    if not node["include_nulls"]:
        turn.rows.uses += used_for("filter", everything)
