"""DuckDB's rules for what a name in a SELECT refers to. This is FORGE's one name resolver.

DuckDB's parser leaves names unresolved, and its binder does not tell what it made of them. So FORGE repeats the rules
here, and a test compares them with DuckDB. They are:

1. Case makes no difference.
2. A name is, in this order: a column qualified by its table, a column of the FROM clause, the whole row of a table,
   or an alias of the select list. In the clauses that run after the select list, such as HAVING and ORDER BY, an alias
   comes before a row. As a whole entry of ORDER BY or DISTINCT ON, it comes before a column too (`resolve`).
3. A number in GROUP BY, ORDER BY or DISTINCT ON is a position in the select list (`select_position`).
4. A FROM clause can rename its tables and their columns, merge columns with USING, and hide the right side of a join
   (`table_alias` to `hides_right_side`).
5. A star stands for columns, which EXCLUDE, REPLACE and RENAME can edit (the `star_` functions).

This module knows no tables. `resolve` lists what a name could mean, and its caller says which of these exist:

    SELECT a + 1 AS b, b * 2 FROM t

Here `b` means `t.b` if `t` has such a column, and `a + 1` if it has none. Incremental builds look the meanings up among
a query's table slots, and give up when in doubt. Lineage looks them up among columns that may not all be known, and
counts every candidate when in doubt.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Generic, Literal, NamedTuple, TypeVar

from forge_dagster.sql.tree import (
    Tree,
    children,
    ctes,
    function_name,
    is_group_by_all,
    is_query,
    is_recursive,
    rewrite,
    table_name,
    walk,
    walk_outside_subqueries,
)

Target = TypeVar("Target")
#: A column's full name is catalog.schema.table.column. Any parts after these are fields of a struct.
_MAX_NAME_PARTS = 4


# Names in expressions


class Meaning(NamedTuple):
    """One thing that a dotted name could mean. `name` and `table` keep the query's spelling."""

    kind: Literal["column", "alias", "row"]
    #: The column, the alias of the select list, or the table whose whole row is meant.
    name: str
    #: The table that qualifies a column, if any.
    table: str = ""
    #: The rest of the dotted name, which picks fields out of a struct.
    fields: Sequence[str] = ()


class Binding(NamedTuple, Generic[Target]):
    """The meaning that a name has, and what the caller of `resolve` found for it."""

    meaning: Meaning
    target: Target


def resolve(
    path: Sequence[str], look_up: Callable[[Meaning], Target], *, aliases_first: bool = False, rows_last: bool = False
) -> Binding[Target] | None:
    """Return the first meaning of a dotted name, in DuckDB's order, for which `look_up` finds something.

    `look_up` returns an empty or false value for a meaning that does not exist. If none exists, the name belongs to
    a query around this one, or to nothing.
    """
    for meaning in _meanings(path, aliases_first, rows_last):
        if target := look_up(meaning):
            return Binding(meaning, target)
    return None


def _meanings(path: Sequence[str], aliases_first: bool, rows_last: bool) -> Iterator[Meaning]:
    for skipped, (table, column) in enumerate(pairwise(path[:_MAX_NAME_PARTS])):
        yield Meaning("column", column, table, fields=path[skipped + 2 :])
    name, fields = path[0], path[1:]
    if aliases_first:
        yield Meaning("alias", name, fields=fields)
    yield Meaning("column", name, fields=fields)
    if rows_last:
        yield Meaning("alias", name, fields=fields)
    yield Meaning("row", name, fields=fields)
    yield Meaning("alias", name, fields=fields)


def column_path(node: Tree) -> list[str]:
    """Return the parts of a column reference, such as ["o", "amount"], or [] for any other node."""
    path: list[str] = node.get("column_names", [])
    return path


def bare_name(node: Tree) -> str | None:
    """Return the name, in lower case, of a column reference that has no dot. None for any other node."""
    path = column_path(node)
    return path[0].lower() if len(path) == 1 else None


def function_qualifier(node: Tree) -> list[str]:
    """Return what precedes a function's name: its schema, or its first argument as in `name.upper()`."""
    if node.get("class") != "FUNCTION" or "qualified_name" not in node:
        return []
    qualifier: list[str] = node["qualified_name"]["path"][:-1]
    return qualifier


def is_dot_call(node: Tree) -> bool:
    """Return whether a call takes its first argument from before a dot. DuckDB's parser itself puts `main` there."""
    return function_qualifier(node) not in ([], ["main"])


def name_parts(expressions: Iterable[Tree | None]) -> set[str]:
    """Return every part of every column reference in some expressions and their subqueries, in lower case."""
    nodes = (node for expression in filter(None, expressions) for node in walk(expression))
    return {part.lower() for node in nodes for part in column_path(node)}


def referenced_names(query: Tree) -> frozenset[str] | None:
    """Return every name in a query that may be a column's, in lower case.

    Return None if the query can also read columns without naming them: through a star over a table, a position,
    a NATURAL JOIN, a PIVOT, renamed columns or a table's whole row.
    """
    names: set[str] = set()
    query = rewrite(query, _without_exists_star)
    for node in walk(query):
        if node.get("type") in ("POSITIONAL_REFERENCE", "PIVOT") or node.get("ref_type") == "NATURAL":
            return None
        if node.get("type") == "BASE_TABLE" and node["column_name_alias"]:
            return None
        path = function_qualifier(node) or column_path(node)
        names |= {
            name.lower() for name in (*path, *node.get("using_columns", ()), node.get("relation_name", "")) if name
        }
    # In the first part of a recursive CTE, its name still means the table.
    cte_references = {id(reference) for reference, cte in table_references(query) if cte and not is_recursive(cte)}
    return None if _may_read_whole_row(query, frozenset(), cte_references) else frozenset(names)


def _may_read_whole_row(query: Tree, outer_tables: frozenset[str], cte_references: Collection[int]) -> bool:
    """Return whether a query has a star over a table, or a name that is also that of a table which it sees.

    A star over a CTE or a subquery reads only what these name.
    """
    own_nodes = list(walk(query, lambda node: node is query or not is_query(node)))[1:]
    references = [node for node in own_nodes if node.get("type") == "BASE_TABLE" and id(node) not in cte_references]
    tables = outer_tables | {node[key].lower() for node in references for key in ("table_name", "alias") if node[key]}
    for node in own_nodes:
        if node.get("type") == "STAR" and (references or node["relation_name"].lower() in tables):
            return True
        path = function_qualifier(node) or column_path(node)
        if path and path[-1].lower() in tables:
            return True
        if is_query(node) and _may_read_whole_row(node, tables, cte_references):
            return True
    return False


def _without_exists_star(node: Tree) -> Tree | None:
    """Leave out the star of `EXISTS (SELECT * ...)`, which reads no column."""
    query = node["subquery"]["node"] if node.get("subquery_type") == "EXISTS" else {}
    items = query.get("select_list", ())
    if len(items) != 1 or items[0]["class"] != "STAR" or query["modifiers"] or is_group_by_all(query):
        return None
    has_edits = any(items[0][edit] for edit in ("expr", "exclude_list", "qualified_exclude_list", "replace_list"))
    if has_edits or items[0]["rename_list"] or query["group_sets"]:
        return None
    return {**node, "subquery": {"node": rewrite({**query, "select_list": []}, _without_exists_star)}}


# The select list


def select_position(expression: Tree) -> int | None:
    """Return the position in the select list, from 1, that an entry such as `GROUP BY 2` names. Else None."""
    if expression["class"] == "CONSTANT" and expression["literal"]["kind"] == "INTEGER":
        return int(expression["literal"]["text"])
    return None


def output_name(item: Tree) -> str | None:
    """Return the name of a select item's column, or None where DuckDB makes one up from the expression."""
    if item.get("alias"):
        return str(item["alias"])
    path = column_path(item)
    return path[-1] if path else None


def is_unnest(node: Tree) -> bool:
    """Return whether a node calls unnest, which turns a list into rows and a struct into columns."""
    return function_name(node) in ("unnest", "unlist")


def may_expand(item: Tree) -> bool:
    """Return whether a select item may stand for several columns, because it holds a star or calls unnest."""
    return any(node.get("class") == "STAR" or is_unnest(node) for node in walk_outside_subqueries([item]))


# The FROM clause


def table_references(query: Tree) -> Iterator[tuple[Tree, Tree | None]]:
    """Yield each table reference in a query, with the CTE that its name means there, or None for a real table.

    A CTE sees the CTEs before it and those of the queries around it. It sees itself only if it is recursive.
    """
    waiting: list[tuple[Tree, dict[str, Tree]]] = [(query, {})]
    while waiting:
        node, visible = waiting.pop()
        if node.get("type") == "BASE_TABLE":
            yield node, visible.get(table_key(node))
        for name, cte in ctes(node):
            waiting.append((cte, {**visible, name: cte} if is_recursive(cte) else visible))
            visible = {**visible, name: cte}
        waiting += [(child, visible) for child in children(node) if child is not node.get("cte_map")]


def table_key(reference: Tree) -> str:
    """Return the name by which to look up a table or CTE. In a recursive CTE, `recurring.name` means `name`."""
    return table_name(reference).lower().removeprefix("recurring.")


def table_alias(member: Tree) -> str:
    """Return the name that qualifies the columns of a member of a FROM clause. A subquery may have none."""
    return str(member.get("alias") or member.get("table_name") or function_name(member.get("function", {})))


def apply_column_aliases(aliases: Sequence[str], names: Sequence[str]) -> list[str]:
    """Rename the first columns, as `t(x, y)` does: the columns a, b, c become x, y, c."""
    return [*aliases, *names[len(aliases) :]]


def using_sides(join: Tree) -> tuple[str, ...]:
    """Return the sides of a join from which a column that USING or NATURAL merges takes its value."""
    if join["join_type"] == "FULL":
        return "left", "right"
    return ("right",) if join["join_type"] == "RIGHT" else ("left",)


def hides_right_side(join: Tree) -> bool:
    """Return whether the columns of a join's right side can be named only in its own condition."""
    return join["join_type"] in ("SEMI", "ANTI")


# Stars


def star_excludes(star: Tree, table: str, column: str) -> bool:
    """Return whether the EXCLUDE list of a star names this column of this table."""
    if column.lower() in map(str.lower, star["exclude_list"]):
        return True
    return any(_names_column(entry, table, column) for entry in star["qualified_exclude_list"])


def star_replacements(star: Tree) -> dict[str, Tree]:
    """Return the expression for each column, in lower case, in the REPLACE list of a star."""
    return {entry["key"].lower(): entry["value"] for entry in star["replace_list"]}


def star_new_name(star: Tree, table: str, column: str) -> str | None:
    """Return the name that the RENAME list of a star gives this column of this table, if any."""
    return next((entry["value"] for entry in star["rename_list"] if _names_column(entry["key"], table, column)), None)


def _names_column(entry: Tree, table: str, column: str) -> bool:
    return entry["column"].lower() == column.lower() and entry["table"].lower() in ("", table.lower())
