"""Splits one SELECT into a stage below, whose rows can be stored, and the rest above, which reads them.

`split_at_groups` stores the groups:

    before:  SELECT year(day), sum(a) / sum(b) FROM t WHERE c GROUP BY 1 HAVING count(*) > 9
    below:   SELECT year(day) AS key0, count(*) AS total0, sum(a) AS total1, ... FROM t WHERE c GROUP BY 1
    above:   SELECT key0, total1 / total2 FROM <stage> WHERE total0 > 9

`split_at_rows` stores the rows of FROM and WHERE:

    before:  SELECT id, rank() OVER (ORDER BY a) FROM t WHERE c AND a > (SELECT avg(a) FROM u)
    below:   SELECT id AS key0, a AS key1 FROM t WHERE c
    above:   SELECT key0, rank() OVER (ORDER BY key1) FROM <stage> WHERE key1 > (SELECT avg(a) FROM u)

**Invariant.** Each name above means what it meant before. Where that is in doubt, there is no split. A name that is
left over and no longer means anything is DuckDB's to refuse.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from forge_dagster.sql import binding, nodes
from forge_dagster.sql.functions import is_aggregate
from forge_dagster.sql.tree import (
    Tree,
    arguments,
    conjuncts,
    function_name,
    is_group_by_all,
    is_query,
    parse,
    rewrite,
    walk_outside_subqueries,
)
from forge_dagster.transforms.incremental.grouping import reads_a_column
from forge_dagster.transforms.incremental.scope import SlotScope
from forge_dagster.transforms.incremental.select import SelectRelation
from forge_dagster.transforms.incremental.stages.partials import Partials, can_be_merged
from forge_dagster.transforms.incremental.template import slot_node, slots_in

_NAMING_FUNCTIONS = ("alias", "struct_insert", "struct_pack", "struct_update", "union_value")
_Rule = Callable[[Tree], Tree | None]


class Split(NamedTuple):
    """Two templates with the SELECT's slots. `above` has one more, after those, for the rows of `below`."""

    below: Tree
    above: Tree
    #: Whether `below` can be updated from the changed rows alone, as running totals.
    has_running_totals: bool = False


class _DoubtError(Exception):
    """A name might mean something else above the stage."""


class _Keys:
    """Collects the columns of a stage that are no aggregates."""

    def __init__(self, scope: SlotScope, expressions: Iterable[Tree] = ()) -> None:
        self._scope = scope
        self._by_form: dict[str, Tree] = {}
        for expression in expressions:
            self.add(expression)

    @property
    def items(self) -> list[Tree]:
        return list(self._by_form.values())

    def add(self, expression: Tree) -> Tree:
        """Return a reference to the column for an expression."""
        aliased = nodes.with_alias(expression, f"_stage_key{len(self._by_form)}")
        return nodes.column(self._by_form.setdefault(self._scope.canonical_form(expression), aliased)["alias"])

    def find(self, expression: Tree) -> Tree | None:
        item = self._by_form.get(self._scope.canonical_form(expression))
        return item and nodes.column(item["alias"])


def split_at_groups(select: SelectRelation, is_root: bool) -> Split | None:
    """Split a SELECT that groups its rows. Return None if its groups cannot be stored."""
    scope, tree, grouping = select.scope, select.tree, select.grouping
    groups = _group_expressions(select)
    if groups is None or any(map(binding.may_expand, [*tree["select_list"], *grouping.aggregates])):
        return None
    group_keys = _Keys(scope, groups)
    if not (groups or grouping.aggregates) or _spells_a_key_twice(select):
        return None
    calls = [scope.inline_aliases(call) for call in grouping.aggregates]
    types = _describe_aggregates(select, calls)
    unmerged = [
        call
        for call, written, (_, type_) in zip(calls, grouping.aggregates, types, strict=True)
        if not can_be_merged(call, type_, is_final=is_root and _is_only_shown(tree, written))
    ]
    # With the values of count(DISTINCT x) among its keys, the stage needs no DISTINCT.
    distinct = _Keys(scope, (arguments(call)[0] for call in unmerged if _needs_only_distinct_values(call)))
    has_running_totals = all(map(_needs_only_distinct_values, unmerged)) and len(distinct.items) <= 1
    if not has_running_totals and (grouping.has_grouping_sets or not groups):
        return None
    regroups = grouping.has_grouping_sets or (has_running_totals and bool(unmerged))

    keys, partials = _Keys(scope, groups), Partials(select, regroups)
    values = []
    for call, (result_type, argument_type) in zip(calls, types, strict=True):
        if call not in unmerged:
            value = partials.merge(call, argument_type)
        elif regroups:
            value = f"{function_name(call)}(DISTINCT {keys.add(arguments(call)[0])['column_names'][0]})"
        else:
            value = partials.column(call)
        values.append(f"CAST({value} AS {result_type})")
    merged = dict(zip(map(id, grouping.aggregates), _parse_expressions(select, values), strict=True))

    def stored(node: Tree) -> Tree | None:
        return merged[id(node)] if is_aggregate(node) else group_keys.find(scope.inline_aliases(node))

    try:
        above = _read_from_stage(select, scope, stored)
    except _DoubtError:
        return None
    if not regroups:
        above |= {"where_clause": above["having"], "having": None, "aggregate_handling": "STANDARD_HANDLING"}
        above = nodes.group_by_first(above, 0)
    elif not is_group_by_all(tree):
        above["group_expressions"] = [group_keys.find(expression) for expression in groups]
    below = _rows_query(scope, [*keys.items, *partials.items], conjuncts(tree["where_clause"]))
    return Split(nodes.group_by_first(below, len(keys.items)), above, has_running_totals)


def split_at_rows(select: SelectRelation, slots_above: Collection[int]) -> Split | None:
    """Split a SELECT after its WHERE. The conditions that read one of `slots_above` stay above the stage."""
    scope = _without_stars(select)
    if scope is None or _spells_a_key_twice(select):
        return None
    after_groups = binding.name_parts([scope.tree["having"], scope.tree["qualify"], *scope.tree["modifiers"]])
    # There, such a name means the alias unless it is grouped by. A stored column would be taken for a further group.
    if is_group_by_all(scope.tree) and any(scope.is_source_name(name) for name in after_groups & scope.aliases.keys()):
        return None
    conditions = conjuncts(scope.tree["where_clause"])
    late = [condition for condition in conditions if set(slots_in(condition)) & set(slots_above)]
    keys = _Keys(scope)

    def stored(node: Tree) -> Tree | None:
        return keys.add(node) if scope.column_of(node) else None

    try:
        above = _read_from_stage(select, scope, stored)
        above["where_clause"] = nodes.conjunction(_substitute(scope, late, stored, is_sure=True))
        above["group_expressions"] = _substitute(scope, scope.tree["group_expressions"], stored, is_sure=True)
    except _DoubtError:
        return None
    early = [condition for condition in conditions if condition not in late]
    return Split(_rows_query(scope, keys.items or [nodes.constant("INTEGER", "1")], early), above)


def _rows_query(scope: SlotScope, items: Sequence[Tree], conditions: Sequence[Tree]) -> Tree:
    where = nodes.conjunction([scope.inline_aliases(condition) for condition in conditions])
    return nodes.select(items, scope.tree["from_table"], where)


def _group_expressions(select: SelectRelation) -> list[Tree] | None:
    """Return what any grouping set groups by, in the order of GROUP BY. None unless all are plain expressions."""
    if is_group_by_all(select.tree):
        # DuckDB leaves constants out.
        groups = [each for each in select.grouping.group_by if not each or _is_variable(each)]
    else:
        groups = [select.scope.resolve_entry(entry) for entry in select.tree["group_expressions"]]
    plain = [each for each in groups if each and reads_a_column(each) and "SUBQUERY" not in _classes(each)]
    return plain if len(plain) == len(groups) else None


def _spells_a_key_twice(select: SelectRelation) -> bool:
    """Return whether grouping sets name one expression in two ways, which are two keys to DuckDB."""
    entries = select.tree["group_expressions"]
    forms = {select.scope.canonical_form(select.scope.resolve_entry(entry) or entry) for entry in entries}
    return select.grouping.has_grouping_sets and len(forms) < len(entries)


def _is_variable(expression: Tree) -> bool:
    return reads_a_column(expression) or "SUBQUERY" in _classes(expression)


def _classes(expression: Tree) -> set[str | None]:
    return {node.get("class") for node in walk_outside_subqueries([expression])}


def _is_only_shown(query: Tree, call: Tree) -> bool:
    """Return whether an aggregate is a whole column of its SELECT, which computes nothing further from it."""
    is_column = any(call is item for item in query["select_list"])
    others = [*(item for item in query["select_list"] if item is not call), query["having"], query["qualify"]]
    return is_column and call["alias"].lower() not in binding.name_parts(others)


def _needs_only_distinct_values(call: Tree) -> bool:
    is_plain = call["distinct"] and len(arguments(call)) == 1 and not (call["filter"] or call["export_state"])
    return is_plain and not binding.is_dot_call(call) and function_name(call) in ("count", "sum", "avg", "min", "max")


def _describe_aggregates(select: SelectRelation, calls: Sequence[Tree]) -> list[tuple[str, str]]:
    """Return the type of each aggregate, and that of its first argument."""
    if not calls:
        return []
    firsts = [nodes.call("first", *(arguments(call) or [nodes.constant("INTEGER", "1")])[:1]) for call in calls]
    query = select.sql(nodes.select([*calls, *firsts], select.source), select.all_slots("empty"))
    types = [type_ for _, type_ in select.engine.describe(query)]
    return list(zip(types[: len(calls)], types[len(calls) :], strict=True))


def _parse_expressions(select: SelectRelation, texts: Sequence[str]) -> list[Tree]:
    query = parse(select.engine, f"SELECT {', '.join(texts)}") if texts else None
    return query["select_list"] if query else []


def _without_stars(select: SelectRelation) -> SlotScope | None:
    """Return the scope of the same SELECT with its stars written out, if their columns are certain."""
    if not any(node.get("class") == "STAR" for node in walk_outside_subqueries(select.tree["select_list"])):
        return select.scope
    if list(select.output_expressions) != list(select.columns):
        return None
    items = [nodes.with_alias(expression, name) for name, expression in select.output_expressions.items()]
    return replace(select.scope, tree={**select.tree, "select_list": items})


def _read_from_stage(select: SelectRelation, scope: SlotScope, stored: _Rule) -> Tree:
    """Return the SELECT over the stage and without WHERE. `stored` gives what stands for an expression there."""
    tree = scope.tree

    def in_entry(entry: Tree) -> Tree:
        # An entry of ORDER BY or DISTINCT ON that is just a name means an alias before it means a column.
        return entry if binding.bare_name(entry) in scope.aliases else _substitute(scope, [entry], stored)[0]

    def in_modifier(modifier: Tree) -> Tree:
        if "orders" in modifier:
            orders = [{**order, "expression": in_entry(order["expression"])} for order in modifier["orders"]]
            return {**modifier, "orders": orders}
        return {**modifier, "distinct_on_targets": list(map(in_entry, modifier["distinct_on_targets"]))}

    items = _substitute(scope, tree["select_list"], stored, is_sure=True)
    left_over = (binding.column_path(node) for node in walk_outside_subqueries(items))
    if any(path and scope.is_source_name(path[0]) for path in left_over):
        raise _DoubtError
    having, qualify = (
        tree[clause] and _substitute(scope, [tree[clause]], stored)[0] for clause in ("having", "qualify")
    )
    return {
        **tree,
        "select_list": items,
        "from_table": slot_node(len(select.slots)),
        "where_clause": None,
        "having": having,
        "qualify": qualify,
        "modifiers": list(map(in_modifier, tree["modifiers"])),
    }


def _uses_names(node: Tree) -> bool:
    """Return whether a call needs a column's own name: as in `name.upper()`, or for a field of a struct."""
    unnamed = (each["expression"] for each in node.get("arguments", ()) if not each["name"])
    has_bare_column = any(map(binding.column_path, unnamed))
    return binding.is_dot_call(node) or (has_bare_column and function_name(node) in _NAMING_FUNCTIONS)


def _substitute(scope: SlotScope, expressions: Sequence[Tree], stored: _Rule, is_sure: bool = False) -> list[Tree]:
    """Replace the stored parts of some expressions.

    `is_sure` says that in their clause, a name means a column even if an alias has that name too.
    """

    def substitute(node: Tree) -> Tree | None:
        if "whole_slot" in node:
            return node
        if "class" in node and (replacement := stored(node)):
            is_one_name = node["class"] == "COLUMN_REF"
            if not (is_sure or is_one_name or is_aggregate(node)) and binding.name_parts([node]) & shadowing:
                raise _DoubtError
            return nodes.with_alias(replacement, node.get("alias", ""))
        if is_query(node) or node.get("class") in ("LAMBDA", "STAR", "POSITIONAL_REFERENCE") or _uses_names(node):
            raise _DoubtError
        if node.get("class") == "COLUMN_REF" and binding.bare_name(node) not in scope.aliases:
            raise _DoubtError
        return None

    shadowing = {name for name in scope.aliases if scope.is_source_name(name)}
    substituted: list[Tree] = rewrite(list(expressions), substitute)
    return substituted
