"""Finds the lineage of the columns of PIVOT and UNPIVOT.

In `PIVOT sales ON year IN (2023, 2024) USING sum(amount) GROUP BY city`, the column `city` is kept. The columns `2023`
and `2024` each use `amount` as a value and `year` as a filter.

In `UNPIVOT sales ON jan, feb INTO NAME month VALUE amount`, the column `amount` uses `jan` and `feb` as values, `month`
uses nothing, and all other columns are kept.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, product

from forge_dagster.sql import nodes
from forge_dagster.sql.column_lineage.relations import (
    OutputColumn,
    Pivot,
    Relation,
    Select,
    UnknownColumns,
    Use,
    as_uncertain,
    ask_unknown,
    used_for,
    uses_of,
)
from forge_dagster.sql.column_lineage.scope import Scope
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.tree import Tree, arguments, function_name


def _is_dynamic(clause: Tree) -> bool:
    """Return whether an ON clause takes its values from the data. `Statement.parse` marks it with `IN ('')`."""
    values = [entry["star_expr"].get("literal") for entry in clause["entries"]]
    return values in ([], [nodes.constant("STRING", "")["literal"]])


def list_dynamic_values(engine: Engine, node: Tree, to_sql: Callable[[Tree], str]) -> None:
    """Look up the values that a PIVOT takes from the data, and write them into its tree.

    before:  PIVOT sales ON year IN ('') USING sum(amount)
    after:   PIVOT sales ON year IN ('2023', '2024') USING sum(amount)
    """
    for clause in node["pivots"]:
        if not node["unpivot_names"] and clause["entries"] and _is_dynamic(clause):
            query = to_sql(nodes.select(clause["pivot_expressions"], node["source"]))
            values = engine.rows(f"SELECT DISTINCT v::TEXT FROM ({query}) t(v) WHERE v IS NOT NULL ORDER BY 1")
            placeholder = clause["entries"][0]
            clause["entries"] = [{**placeholder, "star_expr": nodes.constant("STRING", value)} for (value,) in values]


def pivot_relation(node: Tree, source: Select, scope: Scope, describe: Callable[[Relation], list[str] | None]) -> Pivot:
    """Return the relation of a PIVOT or UNPIVOT. `describe` asks DuckDB for the names of a relation's columns."""
    pivot = Pivot(nodes.select_all({**node, "alias": "", "column_name_alias": []}), source.ctes, source)
    pivot.rows.uses.append(Use(source.rows))
    if node["unpivot_names"]:
        _add_unpivot_columns(pivot, node, scope)
    else:
        _add_pivot_columns(pivot, node, scope)
    if not pivot.unknown_columns:
        pivot.name_outputs(describe(pivot))
    return pivot


def _add_pivot_columns(pivot: Pivot, node: Tree, scope: Scope) -> None:
    source, clauses, group_by = pivot.source, node["pivots"], node["groups"]
    on_expressions = (expression for clause in clauses for expression in clause["pivot_expressions"])
    filters = used_for("filter", (use for expression in on_expressions for use in scope.uses(expression)))
    # The uses of each aggregate. Without USING, the aggregate is count(*).
    aggregates = [scope.uses(call) + filters for call in node["aggregates"]] or [filters]
    unknown_groups = None
    if group_by:
        _keep(pivot, [output for name in group_by for output in source.outputs_named(name)])
        for name in group_by:
            if not source.outputs_named(name):
                pivot.add_output(name, source.column(name))
    else:
        # Without GROUP BY, it groups by every column that it does not use otherwise.
        _keep(pivot, _unused_columns(source, list(chain(*aggregates))))
        unknown_groups = source.unknown_columns
    pivot.rows.uses += used_for("group", uses_of(pivot.outputs) + (source.all_columns() if unknown_groups else []))
    if unknown_groups or any(map(_is_dynamic, clauses)):
        suffixes = [f"_{call['alias']}".lower() for call in node["aggregates"]] or ["_"]
        pivot.unknown_columns = partial(_unknown_cell_uses, aggregates, suffixes, unknown_groups)
        return
    for entries in product(*(clause["entries"] for clause in clauses)):
        conditions = [
            nodes.not_distinct(expression, nodes.with_alias(value, ""))
            for clause, entry in zip(clauses, entries, strict=True)
            for expression, value in zip(clause["pivot_expressions"], _row_values(entry["star_expr"]), strict=False)
        ]
        for uses in aggregates:
            pivot.cell_conditions[pivot.add_output(None, uses)] = conditions


def _unknown_cell_uses(
    aggregates: Sequence[list[Use]], suffixes: Sequence[str], unknown_groups: UnknownColumns | None, name: str
) -> list[Use]:
    """Return the uses of a PIVOT's column by its name. A name such as `2024_total` ends with its aggregate's alias."""
    fitting = [uses for uses, suffix in zip(aggregates, suffixes, strict=True) if name.lower().endswith(suffix)]
    candidates = fitting or aggregates
    if len(candidates) == 1 and not unknown_groups:
        return list(candidates[0])
    return as_uncertain(chain(*candidates, ask_unknown(unknown_groups, name)))


def _add_unpivot_columns(pivot: Pivot, node: Tree, scope: Scope) -> None:
    [clause], value_names = node["pivots"], node["unpivot_names"]
    entries = [entry["star_expr"] for entry in clause["entries"]]
    unpivoted = [use for entry in entries for use in scope.uses(entry)]
    _keep(pivot, _unused_columns(pivot.source, unpivoted))
    # The NAME columns hold the names of columns, and no data.
    for name in clause["unpivot_names"]:
        pivot.add_output(name)
    for position, name in enumerate(value_names):
        output = pivot.add_output(name)
        for entry in entries:
            values = _row_values(entry)
            output.uses += scope.uses(values[position] if len(values) == len(value_names) else entry)
    pivot.unknown_columns = pivot.source.unknown_columns
    if not node["include_nulls"]:
        pivot.rows.uses += used_for("filter", unpivoted)


def _row_values(entry: Tree) -> list[Tree]:
    """Split an entry such as `(jan, feb)` into its values."""
    return arguments(entry) if function_name(entry) == "row" else [entry]


def _keep(pivot: Pivot, outputs: list[OutputColumn]) -> None:
    pivot.kept = outputs
    for output in outputs:
        pivot.add_output(output.name, [Use(output)])


def _unused_columns(source: Select, uses: list[Use]) -> list[OutputColumn]:
    used = {use.output for use in uses}
    return [output for output in source.outputs if not any(use.output in used for use in output.uses)]
