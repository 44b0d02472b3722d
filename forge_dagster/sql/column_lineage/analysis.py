"""Turns the syntax tree of a query into the graph of `relations`, from which column lineage is read.

**Idea.** Each SELECT is taken in the order in which DuckDB binds it. FROM fills a `Scope` with columns, the select
list adds the outputs, and the other clauses add uses to the relation's `rows`. No data is read. DuckDB is asked only
for the column names that it makes up itself.

**Invariant.** If changing an input column can change a result column, the graph has a path to it from that column or
from `rows`. Where a name or a position is in doubt, every candidate counts as an uncertain use.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from forge_dagster.core.datatypes import nested_parts
from forge_dagster.sql import binding, nodes
from forge_dagster.sql.column_lineage import pivots
from forge_dagster.sql.column_lineage.edges import UNKNOWN_COLUMNS
from forge_dagster.sql.column_lineage.fields import struct_fields
from forge_dagster.sql.column_lineage.relations import (
    FromItem,
    OutputColumn,
    Relation,
    Select,
    SetOperation,
    UnknownColumns,
    Use,
    any_unknown,
    as_uncertain,
    ask_unknown,
    computed_from,
    copy_of,
    field_of,
    used_for,
    uses_of,
)
from forge_dagster.sql.column_lineage.scope import NamedUses, Scope, visible_columns
from forge_dagster.sql.column_lineage.select_items import item_columns, may_expand_struct, modifier_uses, position_uses
from forge_dagster.sql.engine import Engine, SqlError
from forge_dagster.sql.functions import is_aggregate
from forge_dagster.sql.tree import (
    Tree,
    arguments,
    function_name,
    is_group_by_all,
    is_window,
    render,
    walk_outside_subqueries,
)

#: Table functions that return one column, which has the function's name.
_ONE_COLUMN_FUNCTIONS = ("range", "generate_series", "unnest")


def standalone_sql(engine: Engine, query: Tree, ctes: Sequence[Tree]) -> str:
    """Return SQL that runs a part of a query alone: `WITH <the CTEs that it can see> SELECT * FROM (<the part>)`."""
    for with_clause in reversed(ctes):
        query = {**nodes.select_all(nodes.subquery(query)), "cte_map": with_clause}
    return render(engine, query)


@dataclass(frozen=True)
class QueryAnalyser:
    """Analyses the queries that can see one set of tables and CTEs. A WITH clause makes a new analyser."""

    engine: Engine
    #: The relation of each input and CTE, by its name in lower case.
    tables: Mapping[str, Relation]
    #: Makes the inputs known to the engine. It is called before DuckDB is asked for column names.
    bind_inputs: Callable[[], None]
    #: Whether `bind_inputs` gives the inputs' real rows, which tell the columns of a PIVOT without a list of values.
    has_rows: bool = False
    #: The WITH clauses that are in sight, the outermost first.
    ctes: tuple[Tree, ...] = ()
    #: The column names that `WITH name(a, b)` gives each CTE.
    _cte_columns: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def analyse(self, tree: Tree, outer: Scope | None = None) -> Relation:
        """Return the relation of a query. `outer` is the scope around a subquery."""
        inner = self._with_ctes(tree, outer)
        if tree["type"] == "SELECT_NODE":
            return inner._select(tree, outer, self.ctes)
        if "cte_name" in tree:
            relation = inner._recursive_cte(tree, outer)
        else:
            relation = inner._set_operation(tree, outer, self.ctes)
        # The ORDER BY of a set operation sees the result's columns.
        scope = self._new_scope(outer)
        scope.visible = visible_columns(relation)
        scope.from_items.append(FromItem(relation, {}, "", ()))
        relation.rows.uses += modifier_uses(tree, relation, scope)
        return relation

    def _new_scope(self, outer: Scope | None) -> Scope:
        return Scope(self.engine, self.analyse, outer)

    def _describe(self, relation: Relation) -> list[str] | None:
        """Ask DuckDB for the names of a relation's columns. Return None if it cannot bind the relation alone."""
        columns = None if relation.query is None else self._bind(relation.query, relation.ctes)
        return None if columns is None else [name for name, _ in columns]

    def _bind(self, query: Tree, ctes: Sequence[Tree]) -> list[tuple[str, str]] | None:
        with suppress(SqlError):
            self.bind_inputs()
            return self.engine.describe(standalone_sql(self.engine, query, ctes))
        return None

    # CTEs and set operations

    def _with_ctes(self, tree: Tree, outer: Scope | None) -> "QueryAnalyser":
        """Return an analyser that also sees a query's own CTEs. Each of them sees those before it."""
        analyser, entries = self, tree.get("cte_map", {}).get("map", [])
        for count, entry in enumerate(entries, 1):
            relation = analyser.analyse(entry["value"]["query_node"], outer)
            analyser = analyser._with_table(entry["key"], relation, entry["value"]["aliases"])
            analyser = replace(analyser, ctes=(*self.ctes, {"map": entries[:count]}))
        return analyser

    def _with_table(self, name: str, relation: Relation, columns: Sequence[str]) -> "QueryAnalyser":
        key = name.lower()
        return replace(self, tables={**self.tables, key: relation}, _cte_columns={**self._cte_columns, key: columns})

    def _recursive_cte(self, tree: Tree, outer: Scope | None) -> Relation:
        """The recursive part reads the relation that it feeds, so the graph gets a cycle."""
        relation = Relation()
        _add_operand(relation, self.analyse(tree["left"], outer))
        recursing = self._with_table(tree["cte_name"], relation, tree["aliases"])
        _add_operand(relation, recursing.analyse(tree["right"], outer))
        if not tree["union_all"] or tree["key_targets"]:
            relation.rows.uses += used_for("group", relation.all_columns())
        return relation

    def _set_operation(self, tree: Tree, outer: Scope | None, ctes: Sequence[Tree]) -> Relation:
        relation, kind = SetOperation(tree, ctes), tree["setop_type"]
        for number, child in enumerate(tree["children"]):
            operand = self.analyse(child, outer)
            if kind == "EXCEPT" and number > 0:
                relation.rows.uses += [Use(operand.rows), *used_for("filter", operand.all_columns())]
            else:
                relation.positions[operand] = _add_operand(relation, operand, by_name=kind == "UNION_BY_NAME")
        if not kind.startswith("UNION"):
            relation.rows.uses += used_for("filter", relation.all_columns())
        elif not tree["setop_all"]:
            relation.rows.uses += used_for("group", relation.all_columns())
        return relation

    # SELECT

    def _select(self, tree: Tree, outer: Scope | None, ctes: Sequence[Tree]) -> Select:
        select, scope = Select(tree, ctes), self._new_scope(outer)
        scope.visible = self._from_clause(tree["from_table"], scope, select.rows)
        select.from_items, scope.source_rows = scope.from_items, select.source_rows
        group_by_all = self._select_list(select, scope, tree["select_list"])
        select.is_grouped = _is_grouped(tree)
        row_uses = select.rows.uses
        row_uses += used_for("filter", scope.in_condition("filter").uses(tree["where_clause"]))
        for clause in ("having", "qualify"):
            row_uses += used_for("filter", scope.in_condition("filter").uses_with_aliases(tree.get(clause)))
        for entry in tree.get("group_expressions", ()):
            row_uses += used_for("group", position_uses(entry, select) or scope.uses(entry))
        if is_group_by_all(tree):
            row_uses += used_for("group", group_by_all)
        row_uses += modifier_uses(tree, select, scope)
        return select

    def _select_list(self, select: Select, scope: Scope, items: Sequence[Tree]) -> list[Use]:
        """Add the outputs of a SELECT, and return what GROUP BY ALL would group by."""
        unknown_sources: list[UnknownColumns] = []
        # Outputs that each stand for all fields of a struct, however many it has.
        structs: list[OutputColumn] = []
        # Outputs that come from an aggregate or a window, directly or through an alias.
        aggregated: list[OutputColumn] = []
        group_by_all: list[Use] = []
        for item in items:
            expanded = self._expand(item, select, scope) if may_expand_struct(item, scope) else None
            columns, unknown = (expanded, None) if expanded else item_columns(item, scope)
            added = [select.add_output(name, uses) for name, uses in columns]
            if expanded:
                select.rows.uses += used_for("join", uses_of(added))
            elif may_expand_struct(item, scope):
                structs += added or [select.add_output(None, ask_unknown(unknown))]
                # If it unnests a list instead, it multiplies the rows as a join does.
                select.rows.uses += used_for("join", uses_of(added))
            elif unknown:
                unknown_sources.append(unknown)
            if item["alias"] and len(added) == 1:
                scope.aliases[item["alias"].lower()] = added[0]
            combines_rows = any(is_aggregate(node) or is_window(node) for node in walk_outside_subqueries([item]))
            if combines_rows or any(use.output in aggregated for output in added for use in output.uses):
                aggregated += added
            else:
                group_by_all += uses_of(added) + ask_unknown(unknown)
        is_named = not unknown_sources and self._name_outputs(select, structs)
        if structs and not is_named:
            unknown_sources.append(lambda _: as_uncertain(uses_of(structs)))
        select.unknown_columns = any_unknown(unknown_sources)
        return group_by_all

    def _expand(self, item: Tree, select: Select, scope: Scope) -> list[NamedUses] | None:
        """Return the columns of a plain `value.*` or `unnest(value)` if the value has fields, and else None."""
        if item["class"] == "STAR":
            edits = ("exclude_list", "qualified_exclude_list", "replace_list", "rename_list", "expr", "alias")
            values = [] if any(map(item.get, edits)) else [nodes.column(item["relation_name"])]
        else:
            values = arguments(item)
        if len(values) != 1 or values[0]["class"] != "COLUMN_REF" or select.query is None:
            return None
        described = self._bind(nodes.select(values, select.query["from_table"]), self.ctes)
        if described is None or not struct_fields(described[0][1]):
            return None
        kind, parts = nested_parts(described[0][1])
        uses = scope.uses(values[0])
        if kind == "list":
            return [NamedUses(item["alias"] or None, uses)]
        return None if item["alias"] else [NamedUses(name, field_of(uses, [name])) for name, _ in parts]

    def _name_outputs(self, select: Select, structs: Sequence[OutputColumn]) -> bool:
        """Ask DuckDB for the names of nameless outputs and of struct fields. Return whether all now have names."""
        if not structs and all(output.name is not None for output in select.outputs):
            return True
        names = self._describe(select)
        if names and len(structs) == 1:
            # All columns that DuckDB has beyond ours are fields of the one struct.
            position, extra = select.outputs.index(structs[0]), len(names) - len(select.outputs)
            select.outputs[position:position] = [OutputColumn(select, None, structs[0].uses) for _ in range(extra)]
        return select.name_outputs(names)

    # FROM

    def _from_clause(self, node: Tree, scope: Scope, rows: OutputColumn) -> list[NamedUses]:
        """Add the members of a FROM clause to the scope and its conditions to `rows`. Return the columns of `*`."""
        if node["type"] == "EMPTY":
            return []
        if node["type"] == "JOIN":
            return self._join(node, scope, rows)
        column_aliases = node.get("column_name_alias", [])
        if node["type"] == "BASE_TABLE":
            name = binding.table_key(node)
            inner = self.tables[name]
            column_aliases = binding.apply_column_aliases(column_aliases, self._cte_columns.get(name, ()))
        else:
            inner = self._derived_table(node, scope)
        item = FromItem(inner, node, binding.table_alias(node), column_aliases)
        scope.from_items.append(item)
        rows.uses.append(Use(item.rows))
        return visible_columns(item)

    def _derived_table(self, node: Tree, scope: Scope) -> Relation:
        """Return the relation of a subquery, a PIVOT, a VALUES list or a table function."""
        if node["type"] == "SUBQUERY":
            # Any subquery may be lateral, and then sees the members of the FROM clause before it.
            lateral = replace(scope, from_items=list(scope.from_items), condition="join")
            return self.analyse(node["subquery"]["node"], lateral)
        if node["type"] == "PIVOT":
            return self._pivot(node, scope.outer)
        relation = Relation()
        if node["type"] == "EXPRESSION_LIST":
            for position, cells in enumerate(zip(*node["values"], strict=True)):
                relation.add_output(f"col{position}", (use for cell in cells for use in scope.uses(cell)))
            return relation
        call_arguments = arguments(node["function"]) if node.get("function") else []
        uses = [use for argument in call_arguments for use in scope.uses(argument)]
        relation.rows.uses += used_for("join", uses)
        is_unnest = binding.is_unnest(node.get("function") or {}) and len(call_arguments) == 1
        for position, name in enumerate(_table_function_columns(node)):
            relation.add_output(name, uses if is_unnest and not position else computed_from(uses))
        return relation

    def _pivot(self, node: Tree, outer: Scope | None) -> Relation:
        query = nodes.select_all(node["source"])
        source, scope = Select(query, self.ctes), self._new_scope(outer)
        scope.visible = self._from_clause(node["source"], scope, source.rows)
        source.from_items = scope.from_items
        self._select_list(source, scope, query["select_list"])
        if self.has_rows:
            pivots.list_dynamic_values(self.engine, node, partial(standalone_sql, self.engine, ctes=self.ctes))
        return pivots.pivot_relation(node, source, scope, self._describe)

    def _join(self, node: Tree, scope: Scope, rows: OutputColumn) -> list[NamedUses]:
        earlier, left_start = scope.visible, len(scope.from_items)
        left = self._from_clause(node["left"], scope, rows)
        # The right side may be lateral, and the condition sees both sides.
        scope.visible, right_start = earlier + left, len(scope.from_items)
        right = self._from_clause(node["right"], scope, rows)
        scope.visible = earlier + left + right
        # The rows of an anti join are those that do not meet its condition, so its equalities do not count.
        condition_scope = scope if node["join_type"] == "ANTI" else scope.in_condition("join")
        rows.uses += used_for("join", condition_scope.uses(node["condition"]))
        left_scope = replace(scope, outer=None, from_items=scope.from_items[left_start:right_start], visible=left)
        right_scope = replace(scope, outer=None, from_items=scope.from_items[right_start:], visible=right)
        merged = _merge_using_columns(node, scope, left_scope, right_scope, rows)
        scope.visible = earlier
        if binding.hides_right_side(node):
            del scope.from_items[right_start:]
            return left
        columns = [NamedUses(name, merged.get((name or "").lower(), uses)) for name, uses in left]
        # USING may name a column of the left side that is not known yet.
        columns += [NamedUses(name, uses) for name, uses in merged.items() if name not in _lower_names(left)]
        return columns + [column for column in right if (column.name or "").lower() not in merged]


def _merge_using_columns(
    join: Tree, scope: Scope, left: Scope, right: Scope, rows: OutputColumn
) -> dict[str, list[Use]]:
    """Add the conditions of USING or NATURAL to `rows`, and return the uses of each column that they merge."""
    names = [name.lower() for name in join["using_columns"]]
    if join["ref_type"] == "NATURAL":
        names = [name for name in _lower_names(left.visible) if name in _lower_names(right.visible)]
        if any(item.unknown_columns for item in left.from_items + right.from_items):
            rows.uses += used_for("join", as_uncertain(left.all_columns() + right.all_columns()))
    merged = {}
    for name in names:
        uses = {"left": left.resolve([name]), "right": right.resolve([name])}
        rows.uses += used_for("join", uses["left"] + uses["right"])
        # The last column of an ASOF join is matched with the nearest value, and not with an equal one.
        is_equal = join["join_type"] != "ANTI" and not (join["ref_type"] == "ASOF" and name == names[-1])
        if is_equal:
            scope.in_condition("join").equate(uses["left"], uses["right"])
        # After an inner join on equality, the merged column shows the values of both sides.
        sides = ("left", "right") if join["join_type"] == "INNER" and is_equal else binding.using_sides(join)
        merged[name] = [use for side in sides for use in uses[side]]
    return merged


def _lower_names(columns: Sequence[NamedUses]) -> list[str]:
    return [name.lower() for name, _ in columns if name]


def _is_grouped(select: Tree) -> bool:
    clauses = [*select["select_list"], select.get("having"), select.get("qualify"), *select["modifiers"]]
    has_group_by = bool(select.get("group_expressions")) or is_group_by_all(select)
    return has_group_by or any(map(is_aggregate, walk_outside_subqueries(clauses)))


def _table_function_columns(node: Tree) -> Iterator[str | None]:
    """Yield the column names of a table function. None stands for any number of columns with unknown names."""
    name, aliases = function_name(node.get("function", {})), node.get("column_name_alias", [])
    if name in _ONE_COLUMN_FUNCTIONS:
        yield from aliases or [name]
    else:
        yield from [*aliases, None]
    if node.get("with_ordinality") == "WITH_ORDINALITY" and len(aliases) < 2:
        yield "ordinality"


def _add_operand(relation: Relation, operand: Relation, by_name: bool = False) -> list[int | None]:
    """Let the rows of an operand flow into a set operation. Return its entry for `SetOperation.positions`."""
    is_first = not relation.rows.uses
    relation.rows.uses.append(Use(operand.rows))
    if is_first or by_name:
        return _align_by_name(relation, operand)
    return _align_by_position(relation, operand)


def _align_by_name(relation: Relation, operand: Relation) -> list[int | None]:
    positions: list[int | None] = []
    for output in relation.outputs:
        output.uses += operand.column(output.name) if output.name else as_uncertain(operand.all_columns())
        matches = operand.outputs_named(output.name or "")
        positions.append(operand.outputs.index(matches[0]) if matches else None)
    for position, output in enumerate(operand.outputs):
        if position not in positions:
            # An earlier operand may have this column among its unknown ones.
            earlier = ask_unknown(relation.unknown_columns, output.name or UNKNOWN_COLUMNS)
            relation.add_output(output.name, [copy_of(output), *earlier])
            positions.append(position)
    relation.unknown_columns = any_unknown([relation.unknown_columns, operand.unknown_columns])
    return positions


def _align_by_position(relation: Relation, operand: Relation) -> list[int | None]:
    unknown = relation.unknown_columns
    if not unknown and not operand.unknown_columns and len(operand.outputs) == len(relation.outputs):
        for output, source in zip(relation.outputs, operand.outputs, strict=True):
            output.uses.append(copy_of(source))
        return list(range(len(operand.outputs)))
    # The positions are in doubt, so any column of the operand may feed any column of the result.
    for output in relation.outputs:
        output.uses += as_uncertain(operand.all_columns())
    if unknown:
        relation.unknown_columns = lambda name: unknown(name) + as_uncertain(operand.all_columns())
    return []
