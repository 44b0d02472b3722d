"""Turns dbt's data tests into expectations.

A generic test that one of FORGE's kinds can express becomes an expectation of the tested dataset. Any other test is a
query for failing rows. That becomes a view, with the expectation that it has no row.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from forge_dagster.core.quoting import literal
from forge_dagster.dbt_import.context import Conversion
from forge_dagster.dbt_import.draft import Part
from forge_dagster.dbt_import.manifest import Node
from forge_dagster.dbt_import.queries import LOST_TIME_OF_DAY
from forge_dagster.dbt_import.references import sql_name
from forge_dagster.dbt_import.report import CannotConvertError

#: How dbt decides that a test has failed, unless its config says otherwise.
_DEFAULT_THRESHOLDS = {"fail_calc": "count(*)", "warn_if": "!= 0", "error_if": "!= 0"}
_DURATIONS = {"second": "s", "minute": "m", "hour": "h", "day": "d", "week": "w"}
#: An entry under `expect`.
_Expectation = dict[str, Any]


class _NoSuchKindError(Exception):
    """The test has a setting that no kind of expectation has."""


@dataclass(frozen=True)
class _Test:
    """A generic test with its arguments."""

    conversion: Conversion
    node: Node
    arguments: Mapping[str, Any]

    @property
    def column(self) -> str:
        return _plain_column(self.arguments.get("column_name"))

    def condition(self, sql: str) -> str:
        """Translate SQL from the test's arguments."""
        condition, notes = self.conversion.queries.expression(sql)
        self.conversion.note(self.node, notes)
        return condition


def _plain_column(name: Any) -> str:
    if not (match := re.fullmatch(r'(\w+)|["`]([^"`]+)["`]', str(name or "").strip())):
        raise _NoSuchKindError
    return match[1] or match[2]


def _one_of(test: _Test, values: str, quoted: str) -> _Expectation:
    listed = test.arguments[values]
    is_sql = not test.arguments.get(quoted, True) and any(isinstance(value, str) for value in listed)
    if is_sql or not isinstance(listed, list) or None in listed:
        raise _NoSuchKindError
    return {"one_of": {"column": test.column, "values": listed}}


def _references(test: _Test) -> _Expectation:
    tested = _tested_node(test.conversion, test.node)
    others = [parent for parent in test.conversion.manifest.parents(test.node) if parent is not tested]
    [target] = others or [tested]
    to = f"{test.conversion.names.of(target)}.{_plain_column(test.arguments['field'])}"
    return {"references": {"column": test.column, "to": to}}


def _between(test: _Test, is_strict: bool) -> _Expectation:
    bounds = {end: value for end in ("min", "max") if (value := test.arguments.get(f"{end}_value")) is not None}
    if not is_strict and all(isinstance(value, int | float) for value in bounds.values()):
        return {"range": {"column": test.column, **bounds}}
    operators = {"min": ">", "max": "<"} if is_strict else {"min": ">=", "max": "<="}
    comparisons = (f"{test.arguments['column_name']} {operators[end]} {value}" for end, value in bounds.items())
    return {"holds": test.condition(" AND ".join(comparisons))}


def _not_empty(test: _Test) -> _Expectation:
    column = sql_name(test.column)
    return {"holds": f"trim({column}) <> ''" if test.arguments.get("trim_whitespace", True) else f"{column} <> ''"}


def _recent(test: _Test) -> _Expectation:
    within = f"{int(test.arguments['interval'])}{_DURATIONS[test.arguments['datepart']]}"
    return {"fresh": {"column": _plain_column(test.arguments["field"]), "within": within}}


#: For each generic test: the arguments that are understood besides its column, and its expectation.
_KINDS: dict[str, tuple[str, Callable[[_Test], _Expectation]]] = {
    "unique": ("", lambda test: {"unique": test.column}),
    "not_null": ("", lambda test: {"not_null": test.column}),
    "accepted_values": ("values quote", lambda test: _one_of(test, "values", "quote")),
    "relationships": ("to field", _references),
    "dbt_utils.accepted_range": (
        "min_value max_value inclusive",
        lambda test: _between(test, is_strict=not test.arguments.get("inclusive", True)),
    ),
    "dbt_utils.expression_is_true": (
        "expression",
        lambda test: {
            "holds": test.condition(f"{test.arguments.get('column_name', '')} {test.arguments['expression']}".strip())
        },
    ),
    "dbt_utils.not_empty_string": ("trim_whitespace", _not_empty),
    "dbt_utils.recency": ("field datepart interval", _recent),
    "dbt_utils.unique_combination_of_columns": (
        "combination_of_columns quote_columns",
        lambda test: {"unique": [_plain_column(name) for name in test.arguments["combination_of_columns"]]},
    ),
    "dbt_expectations.expect_column_values_to_be_unique": ("", lambda test: {"unique": test.column}),
    "dbt_expectations.expect_column_values_to_not_be_null": ("", lambda test: {"not_null": test.column}),
    "dbt_expectations.expect_column_values_to_be_null": (
        "",
        lambda test: {"holds": f"{sql_name(test.column)} IS NULL"},
    ),
    "dbt_expectations.expect_column_values_to_be_in_set": (
        "value_set quote_values",
        lambda test: _one_of(test, "value_set", "quote_values"),
    ),
    "dbt_expectations.expect_column_values_to_be_between": (
        "min_value max_value strictly",
        lambda test: _between(test, is_strict=bool(test.arguments.get("strictly"))),
    ),
    "dbt_expectations.expect_column_values_to_match_regex": (
        "regex",
        lambda test: {"holds": f"regexp_matches({sql_name(test.column)}, {literal(test.arguments['regex'])})"},
    ),
    "dbt_expectations.expect_compound_columns_to_be_unique": (
        "column_list quote_columns",
        lambda test: {"unique": [_plain_column(name) for name in test.arguments["column_list"]]},
    ),
}


def convert_data_test(conversion: Conversion, node: Node) -> str:
    """Convert a generic or singular test, and return the dataset that has its expectation."""
    part = Part(node.unique_id, "expectation")
    if node.test_metadata and part not in conversion.rejected:
        try:
            expectation, tested = _as_expectation(conversion, node), conversion.names.of(_tested_node(conversion, node))
        except (_NoSuchKindError, KeyError, ValueError, TypeError):
            conversion.notes.pop(node.unique_id, None)
        else:
            if tested not in conversion.datasets:
                raise CannotConvertError(f"It tests {tested}, which is left out.")
            conversion.datasets[tested].add("expect", expectation | _severity(conversion, node), part)
            return tested
    return _as_view(conversion, node)


def _tested_node(conversion: Conversion, node: Node) -> Node:
    """Return the node that a generic test is declared on. For a source, only its argument `model` tells."""
    if node.attached_node:
        return conversion.manifest.nodes[node.attached_node]
    assert node.test_metadata
    names = re.findall(r"""['"]([^'"]+)['"]""", node.test_metadata.arguments.get("model", ""))
    [source] = [each for each in conversion.manifest.parents(node) if [each.source_name, each.name] == names]
    return source


def _as_expectation(conversion: Conversion, node: Node) -> _Expectation:
    assert node.test_metadata
    name = ".".join(filter(None, (node.test_metadata.namespace, node.test_metadata.name)))
    understood, convert = _KINDS[name]
    arguments = {
        key: value for key, value in node.test_metadata.arguments.items() if key != "model" and value is not None
    }
    filters = [condition for condition in (node.config.get("where"), arguments.pop("row_condition", None)) if condition]
    is_overridden = any(
        macro.package_name == conversion.manifest.project_name
        and macro.name.endswith(f"test_{node.test_metadata.name}")
        for macro in conversion.manifest.macros_called_by(node)
    )
    has_jinja = re.search(r"\{\{|\{%|\b(env_)?var\(", str([arguments, filters]))
    if arguments.keys() - {"column_name", *understood.split()} or is_overridden or has_jinja or _has_thresholds(node):
        raise _NoSuchKindError
    test = _Test(conversion, node, arguments)
    expectation = convert(test)
    if not filters:
        return expectation
    condition = (
        f"{sql_name(expectation['not_null'])} IS NOT NULL" if "not_null" in expectation else expectation["holds"]
    )
    selected = " AND ".join(f"({test.condition(each)})" for each in filters)
    return {"holds": f"CASE WHEN {selected} THEN {condition} END"}


def _as_view(conversion: Conversion, node: Node) -> str:
    query = conversion.queries.query(node)
    conversion.queries.require_known_functions(query)
    dataset = conversion.new_dataset(node)
    dataset.add("view", True)
    conversion.note(node, query.notes)
    severity = _severity(conversion, node)
    if node.test_metadata:
        effect = "" if severity else " That fails the build, but holds no dataset back."
        conversion.note(node, [f"It becomes a view of the failing rows.{effect}"])
    if not _has_thresholds(node):
        dataset.files[".sql"] = query.sql.encode()
        dataset.add("expect", {"holds": "false", "name": "has_no_rows", **severity})
        return dataset.name

    settings = {key: node.config.get(key) or default for key, default in _DEFAULT_THRESHOLDS.items()}
    failures, _ = conversion.queries.expression(settings["fail_calc"])
    dataset.files[".sql"] = f"SELECT {failures} AS failures FROM (\n{query.sql})\n".encode()
    if not severity:
        dataset.add("expect", {"holds": f"NOT (failures {settings['error_if']})", "name": "error_if"})
    dataset.add("expect", {"holds": f"NOT (failures {settings['warn_if']})", "name": "warn_if", "severity": "warn"})
    return dataset.name


def _has_thresholds(node: Node) -> bool:
    return any((node.config.get(key) or default) != default for key, default in _DEFAULT_THRESHOLDS.items())


def _severity(conversion: Conversion, node: Node) -> _Expectation:
    if str(node.config.get("severity")).lower() == "warn":
        return {"severity": "warn"}
    if LOST_TIME_OF_DAY in conversion.notes.get(node.unique_id, ()):
        conversion.note(
            node, ["It only warns, since today's rows may fail it. Write $today + 1 where those should pass."]
        )
        return {"severity": "warn"}
    return {}
