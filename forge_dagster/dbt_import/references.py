"""Puts FORGE's names in the place of dbt's tables, without changing what any other name in the query means.

In dbt a table has a schema, so no CTE can hide it. A plain name can be hidden, and such a CTE is renamed:

    before:  WITH orders AS (...) SELECT orders.id FROM orders JOIN "db"."main"."orders" o USING (id)
    after:   WITH orders_cte AS (...) SELECT orders.id FROM orders_cte AS orders JOIN orders o USING (id)
"""

import re
from collections.abc import Mapping
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import duckdb

from forge_dagster.core.errors import Location
from forge_dagster.core.quoting import ident
from forge_dagster.sql import binding
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.statement import Statement
from forge_dagster.sql.text import splice, tokens
from forge_dagster.sql.tree import Tree, ctes, walk


class Target(NamedTuple):
    name: str
    #: What the table was called in the database. The query may use that to qualify its columns.
    old_name: str


def sql_name(name: str) -> str:
    """Return a name with quotes only if it needs them."""
    return name if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and name.lower() not in _keywords() else ident(name)


def name_tables(engine: Engine, sql: str, targets: Mapping[str, Target]) -> str:
    """Replace each placeholder in a query by the name of its target. Raises InvalidError for a syntax error."""
    statement = Statement.parse(engine, sql, Location("query", 1))
    words = [(start, token.strip('"').lower()) for start, token in tokens(sql)]
    lengths = {start: len(token.encode()) for start, token in tokens(sql)}
    qualifiers = {word for (_, word), (_, following) in pairwise(words) if following == "."}
    # The offsets in the tree of a dynamic PIVOT are those of another text.
    references = [] if statement.has_dynamic_pivot else list(binding.table_references(statement.tree))
    without_alias = {reference["query_location"] for reference, _ in references if not reference["alias"]}
    hidden = _hidden_names(engine, statement, targets)
    new_names = {name: _unused(f"{name}_cte", {word for _, word in words}) for name in hidden}
    cte_uses = {reference["query_location"] for reference, cte in references if cte}

    edits = {}
    for index, (start, word) in enumerate(words):
        if target := targets.get(word):
            is_qualifier = target.old_name.lower() in qualifiers - {target.name.lower()}
            text = sql_name(target.name)
            if is_qualifier and start in without_alias:
                text += f" AS {sql_name(target.old_name)}"
            elif is_qualifier and [word for _, word in words[index + 1 : index + 2]] == ["."]:
                text = sql_name(target.old_name)
            edits[start] = lengths[start], text
        elif word in new_names and (start in cte_uses or _defines_cte([word for _, word in words[index - 1 :]])):
            alias = f" AS {sql_name(word)}" if start in without_alias else ""
            edits[start] = lengths[start], sql_name(new_names[word]) + alias
    return splice(sql, edits)


def _hidden_names(engine: Engine, statement: Statement, targets: Mapping[str, Target]) -> set[str]:
    """Return the names of the CTEs that would hide a table at a place where the query reads it."""
    clashing = {name for node in walk(statement.tree) for name, _ in ctes(node)}
    clashing &= {target.name.lower() for target in targets.values()}
    if not clashing:
        return set()
    # A copy of the tree, with the tables under their new names.
    tree = Statement.parse(engine, statement.text, statement.location).tree
    renamed: list[Tree] = []
    for reference, _ in list(binding.table_references(tree)):
        if target := targets.get(binding.table_key(reference)):
            reference["qualified_name"] = {"path": [target.name]}
            renamed.append(reference)
    hidden = {binding.table_key(each) for each, cte in binding.table_references(tree) if cte and each in renamed}
    # Under RECURSIVE, a CTE that names itself would become recursive.
    return clashing if any(token == "recursive" for _, token in tokens(statement.text)) else hidden


def _defines_cte(words: list[str]) -> bool:
    """Return whether the second of these words is the name in `WITH name [(columns)] AS (`."""
    if words[0] not in ("with", "recursive", ","):
        return False
    rest = words[words.index(")") + 1 :] if words[2:3] == ["("] else words[2:]
    return rest[:2] in (["as", "("], ["as", "materialized"], ["as", "not"])


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    return name


@cache
def _keywords() -> frozenset[str]:
    with duckdb.connect() as connection:
        query = "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category <> 'unreserved'"
        return frozenset(word for (word,) in connection.execute(query).fetchall())
