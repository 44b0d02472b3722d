"""Finds the columns of a query's result from the columns of its inputs alone."""

import json
from collections.abc import Mapping

from forge_dagster.core.datatypes import TEXT
from forge_dagster.sql.engine import Engine, empty_table_sql
from forge_dagster.sql.memo import remembered


def describe_result(engine: Engine, query: str, inputs: Mapping[str, Mapping[str, str]]) -> list[tuple[str, str]]:
    """Return the name and type of each column of a query that reads only these tables, given with their columns."""

    def compute() -> str:
        with engine.scratch():
            for table, columns in inputs.items():
                # A table must have at least one column.
                engine.bind(table, empty_table_sql(columns or {"unknown": TEXT}))
            return json.dumps(engine.describe(query))

    tables = [(table, list(columns.items())) for table, columns in inputs.items()]
    return [(name, type_) for name, type_ in remembered(("columns", query, tables), compute)]
