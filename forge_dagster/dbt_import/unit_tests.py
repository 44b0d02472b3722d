"""Turns dbt's unit tests into FORGE's."""

import re
from typing import Any

from forge_dagster.dbt_import.context import Conversion
from forge_dagster.dbt_import.draft import Part
from forge_dagster.dbt_import.manifest import Fixture, Node
from forge_dagster.dbt_import.report import CannotConvertError


def convert_unit_test(conversion: Conversion, node: Node) -> str:
    """Add the test to its model, and return that dataset's name."""
    model = next(iter(conversion.manifest.parents(node)), None)
    if model is None or (name := conversion.names.of(model)) not in conversion.datasets:
        raise CannotConvertError("Its model is left out.")
    macros = dict(node.overrides.get("macros") or {})
    if macros.pop("is_incremental", False):
        raise CannotConvertError("It tests incremental logic, which is gone. FORGE checks updates in every unit test.")
    query, variables = conversion.queries.query(model), node.overrides.get("vars") or {}
    if macros or node.overrides.get("env_vars") or variables.keys() - query.parameters.keys():
        raise CannotConvertError("It overrides what is now frozen in the SQL. Write it anew under tests.")

    test: dict[str, Any] = {"name": node.name}
    if variables:
        test["parameters"] = {query.parameters[variable]: value for variable, value in variables.items()}
    inputs = [fixture for fixture in node.given if fixture.input.strip() != "this"]
    test["given"] = {conversion.names.of(_input(conversion, model, each)): _rows(conversion, each) for each in inputs}
    test["then"] = _rows(conversion, node.expect)
    if "$today" in query.sql:
        conversion.note(node, ["It runs with $today as 2000-01-01. Set today under its parameters if that matters."])
    conversion.datasets[name].add("tests", test, Part(node.unique_id))
    return name


def _input(conversion: Conversion, model: Node, fixture: Fixture) -> Node:
    """Return the node that `ref('orders')` or `source('shop', 'orders')` means among those that a model reads."""
    call, *version = re.split(r",\s*(?:v|version)\s*=", fixture.input)
    names = re.findall(r"""['"]([^'"]+)['"]""", call)
    for parent in conversion.manifest.parents(model):
        is_named = names in ([parent.source_name or parent.package_name, parent.name], [parent.name])
        is_same_kind = (parent.resource_type == "source") == call.strip().startswith("source")
        if is_named and is_same_kind and all(each.strip(" '\")") == parent.version for each in version):
            return parent
    raise CannotConvertError(f"Its model does not read {fixture.input}. Mend it in dbt.")


def _rows(conversion: Conversion, fixture: Fixture) -> list[dict[str, Any]]:
    if isinstance(fixture.rows, str):
        return conversion.queries.rows(fixture.rows)
    if fixture.format == "csv":
        return [{column: value or None for column, value in row.items()} for row in fixture.rows]
    return fixture.rows
