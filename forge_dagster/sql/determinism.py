"""Finds what would let a query give different results from the same inputs.

FORGE rebuilds a table only when its code or its inputs change, so nothing else may affect the result. What certainly
does, such as `now()`, is an error. What may, such as LIMIT without ORDER BY, is a warning.
"""

from collections.abc import Iterator
from typing import NamedTuple

from forge_dagster.core.table_names import Namespace
from forge_dagster.sql.binding import bare_name
from forge_dagster.sql.functions import (
    ORDER_SENSITIVE_AGGREGATES,
    ORDER_SENSITIVE_WINDOWS,
    PURE_TABLE_FUNCTIONS,
    name_set,
)
from forge_dagster.sql.tree import Tree, arguments, find_modifier, function_name, is_query, is_window, walk

ONE_SELECT_HINT = "A transform is one SELECT, and FORGE writes its result."

#: Functions that read the clock.
CLOCK = name_set(
    """ago current_date current_localtime current_localtimestamp current_time current_timestamp get_current_time
    get_current_timestamp localtime localtimestamp now pg_conf_load_time pg_postmaster_start_time today
    transaction_timestamp"""
)
#: Functions that draw random numbers.
CHANCE = name_set("gen_random_uuid random reservoir_quantile setseed uuid uuidv4 uuidv7")
#: Functions that read or change the session or the machine.
SESSION = name_set(
    """current_catalog current_connection_id current_database current_query current_query_id current_role
    current_schema current_schemas current_setting current_transaction_id current_user currval getenv getvariable
    in_search_path nextval pg_sleep session_user setval sleep_ms stats txid_current vector_type version write_log"""
)
#: Clock functions that also work without brackets, and then parse as columns.
_CLOCK_KEYWORDS = name_set("current_date current_time current_timestamp localtime localtimestamp")
_READING_QUERIES = ("SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE")


class Violation(NamedTuple):
    """A node of a query, what is wrong with it, and what to do about that."""

    node: Tree
    message: str
    hint: str


def find_forbidden(tree: Tree) -> Iterator[Violation]:
    """Yield each part of a query that depends on more than its declared inputs, or that writes."""
    for node in walk(tree):
        if violation := _forbidden_call(node) or _forbidden_source(node):
            yield violation
        if node.get("sample"):
            yield Violation(node, "A sample depends on chance.", "Filter by a hash of the key instead.")


def _forbidden_call(node: Tree) -> Violation | None:
    keyword = bare_name(node)
    name = keyword if keyword in _CLOCK_KEYWORDS else function_name(node)
    # With one argument, age() measures up to today. In born.age(), that argument is parsed as the schema.
    is_age_today = name == "age" and len(arguments(node)) + bool(node.get("schema")) == 1
    if name in CLOCK or is_age_today:
        hint = "Use $today, which is the date of the run, or the expectation fresh."
        return Violation(node, f"{name} depends on the clock.", hint)
    if name in CHANCE:
        hint = "Derive the value from the row, as with sha256 of its key."
        return Violation(node, f"{name} depends on chance.", hint)
    if name in SESSION:
        return Violation(node, f"{name} depends on where the query runs.", "Use a parameter.")
    return None


def _forbidden_source(node: Tree) -> Violation | None:
    kind = node.get("type")
    if kind == "TABLE_FUNCTION":
        call = node["function"]
        if call.get("schema", "").lower() in (Namespace.OBJECTS, Namespace.LINKS):
            hint = "Remove the brackets. Other times are for forge query."
            return Violation(call, "A transform reads objects and links as they hold now.", hint)
        if function_name(call) not in PURE_TABLE_FUNCTIONS:
            hint = "Declare the files as a source in forge.yaml, and read that by its name."
            return Violation(call, f"{function_name(call)} reads something that is not a declared input.", hint)
    if kind == "SHOW_REF":
        return Violation(node, "DESCRIBE, SHOW and SUMMARIZE are not repeatable.", "Write a SELECT.")
    if is_query(node) and kind not in _READING_QUERIES:
        verb = node["type"].partition("_")[0]
        return Violation(node, f"{verb} writes.", ONE_SELECT_HINT)
    return None


def find_order_dependent(tree: Tree) -> Iterator[Violation]:
    """Yield each part of a query whose result depends on an order of rows that the query does not fix."""
    for node in walk(tree):
        if violation := _unordered_call(node) or _unordered_query(node):
            yield violation


def _unordered_call(node: Tree) -> Violation | None:
    name = function_name(node)
    if is_window(node):
        is_sensitive = name in ORDER_SENSITIVE_WINDOWS or name in ORDER_SENSITIVE_AGGREGATES
        is_unordered = is_sensitive and not (node["orders"] or node["arg_orders"])
        hint = "Order it by a unique key."
    else:
        is_unordered = name in ORDER_SENSITIVE_AGGREGATES and not node["order_bys"]["orders"]
        hint = f"Write {name}(... ORDER BY ...)."
    return Violation(node, f"{name} without ORDER BY may differ from run to run.", hint) if is_unordered else None


def _unordered_query(node: Tree) -> Violation | None:
    if "modifiers" not in node or find_modifier(node, "ORDER"):
        return None
    hint = "Order by a unique key."
    limit, distinct = find_modifier(node, "LIMIT"), find_modifier(node, "DISTINCT")
    if limit and (bound := limit["limit"] or limit["offset"]):
        return Violation(bound, "LIMIT without ORDER BY may keep other rows in each run.", hint)
    if distinct and (targets := distinct["distinct_on_targets"]):
        return Violation(targets[0], "DISTINCT ON without ORDER BY may keep other rows in each run.", hint)
    return None
