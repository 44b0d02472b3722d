"""A `gx` expectation: what `forge check` refuses of it, and its verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from forge_dagster.core.errors import ForgeError, InvalidError
from forge_dagster.core.quoting import idents, literal
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import InferredSchema
from forge_dagster.expectations.base import PASSED, SAMPLE_ROWS, CheckedRows, CheckOutcome, Expectation
from forge_dagster.expectations.gx import library
from forge_dagster.expectations.gx.column_types import is_type_name_of
from forge_dagster.expectations.gx.conditions import Conditions
from forge_dagster.expectations.gx.inputs import BOUNDS, INPUTS, GxInput, InputRequest
from forge_dagster.expectations.gx.operands import USE_HOLDS
from forge_dagster.expectations.gx.ranks import ROW
from forge_dagster.sql.engine import Engine, empty_table_sql
from forge_dagster.store.warehouse.base import Warehouse

_COLUMN_ARGUMENTS = ("column", "column_A", "column_B", "column_list")
#: FORGE selects the rows and asks for the result itself.
_NOT_PASSED_ON = ("row_condition", "condition_parser", "result_format")
_ABOUT_NAMES = (
    "expect_column_to_exist",
    "expect_table_column_count_to_be_between",
    "expect_table_column_count_to_equal",
    "expect_table_columns_to_match_ordered_list",
    "expect_table_columns_to_match_set",
)
_ABOUT_TYPES = (
    "expect_column_type_to_be",
    "expect_column_values_to_be_in_type_list",
    "expect_column_values_to_be_of_type",
)


def columns_named(arguments: Mapping[str, Any]) -> tuple[str, ...]:
    values = (arguments[key] for key in _COLUMN_ARGUMENTS if key in arguments)
    return tuple(
        dict.fromkeys(str(name) for value in values for name in (value if isinstance(value, list) else [value]))
    )


@dataclass(frozen=True)
class GreatExpectation(Expectation):
    type: str
    arguments: Mapping[str, Any]
    #: The table's columns by its name, which `bind` notes for `validate`.
    _bound: dict[str, InferredSchema] = field(default_factory=dict, compare=False)

    def bind(self, engine: Engine, table: str, schemas: Mapping[str, InferredSchema]) -> None:
        """A build requires only that the columns exist. Whatever else `validate` refuses fails as a check there."""
        self._bound[table] = schemas[table]
        if self.type not in _ABOUT_NAMES:
            for column in self.columns:
                schemas[table].require_column(column, table, self.location)

    def validate(self) -> None:
        """Tries the arguments, and where the column types are known, prepares the input for an empty table."""
        try:
            condition = self._row_condition()
            for table, schema in self._bound.items():
                for column in self.columns:
                    schema.require_column(column, table, self.location)
                has_all = schema.complete or (not condition and all(find_name(c, schema.columns) for c in self.columns))
                if self.type in INPUTS and schema.columns and has_all and not schema.guessed:
                    with Engine(Warehouse(Path()), reach=()) as engine:
                        self._configured(
                            INPUTS[self.type](self._request(engine, empty_table_sql(schema.columns), condition))
                        )
        except ForgeError as error:
            [problem] = error.problems
            raise InvalidError(problem.message, self.location, problem.hint) from None

    def _row_condition(self) -> Any:
        """The condition as Great Expectations parses it, if there is one. Raises for a wrong type or argument."""
        placeholders = {}
        if any(isinstance(self.arguments.get(name), str | date) for name in BOUNDS):
            # It would refuse text, or a date beside a timestamp, although it will only get their ranks.
            placeholders = {name: 0 for name in BOUNDS if name in self.arguments}
        expectation = library.create_expectation(self.type, {**self.arguments, **placeholders})
        if self.type not in (*INPUTS, *_ABOUT_NAMES, *_ABOUT_TYPES):
            hint = "Write the check in SQL: as holds, or as a transform with its own expectations."
            if "like_pattern" in self.type:
                hint = f"Use a regular expression, or LIKE. {USE_HOLDS}"
            raise InvalidError(f"FORGE cannot run {self.type}, which does not work on pandas.", hint=hint)
        return expectation.row_condition if self.arguments.get("row_condition") else None

    def _request(self, engine: Engine, rows: str, condition: Any) -> InputRequest:
        """Numbers the rows, and keeps those that meet the condition."""
        types = engine.columns(rows)
        named = Conditions(engine, rows, types).column
        columns = {name: named(name) for name in self.columns}
        kept = types if condition else dict.fromkeys(column.name for column in columns.values())
        if kept:
            rows = f"FROM {engine.materialize(f'SELECT {idents(kept)}, row_number() OVER () AS {ROW} FROM ({rows})')}"
        if condition:
            rows = f"FROM {engine.materialize(f'{rows} WHERE {Conditions(engine, rows, types).sql(condition)}')}"
        return InputRequest(engine, rows, columns, self.arguments)

    def _configured(self, given: GxInput) -> Any:
        written = {name: value for name, value in self.arguments.items() if name not in _NOT_PASSED_ON}
        return library.create_expectation(given.type or self.type, {**written, **given.arguments})

    def evaluate(self, checked: CheckedRows, count: int | None = None) -> CheckOutcome:
        engine, condition = checked.engine, self._row_condition()
        if self.type in _ABOUT_NAMES:
            return self._verdict_on_names(list(engine.columns(checked.rows)))
        if self.type in _ABOUT_TYPES:
            return self._verdict_on_type(engine, checked.rows)
        with engine.scratch():
            request = self._request(engine, checked.rows, condition)
            given = INPUTS[self.type](request)
            success, result = library.run(self._configured(given), given.columns)
            if success:
                return PASSED
            if "distinct_values" in self.type:
                return self._failed_on_distinct_values(request, given, result)
            if "unexpected_count" in result:
                return self._failed_rows(request, result["unexpected_count"], result["partial_unexpected_index_list"])
            if condition and self.node.masks:
                # The condition may read a marked column, and what is observed under it would tell of that column.
                return self._failed("that does not hold")
            return self._failed(f"observed {given.shown(result.get('observed_value'))}")

    def _verdict_on_names(self, names: Sequence[str]) -> CheckOutcome:
        """As everywhere in FORGE, the case of a column's name does not count."""
        written = [*self.columns, *map(str, self.arguments.get("column_set") or ())]
        given = GxInput({find_name(name, written) or name: [] for name in names})
        if library.run(self._configured(given), given.columns)[0]:
            return PASSED
        return self._failed(f"observed {len(names) if 'count' in self.type else names}")

    def _verdict_on_type(self, engine: Engine, rows: str) -> CheckOutcome:
        [(_, type_)] = engine.describe(f"SELECT {idents(self.columns)} FROM ({rows})")
        names = self.arguments.get("type_list", [self.arguments.get("type_")])
        if names is None or any(is_type_name_of(str(name), type_) for name in names):
            return PASSED
        return self._failed(f"observed {type_}")

    def _failed_on_distinct_values(
        self, request: InputRequest, given: GxInput, result: Mapping[str, Any]
    ) -> CheckOutcome:
        """Great Expectations counts the values that are not in the set. A verdict counts their rows."""
        if not result.get("unexpected_count"):
            return self._failed(f"the column lacks {result['missing_count']} of these values")
        [ranks] = given.columns.values()
        outside = ranks.index[ranks.notna() & ~ranks.isin(given.arguments["value_set"] or [])]
        return self._failed_rows(request, len(outside), outside)

    def _failed_rows(self, request: InputRequest, count: int, positions: Sequence[int]) -> CheckOutcome:
        first = literal([int(position) + 1 for position in positions[:SAMPLE_ROWS]])
        rows = f"{request.rows} QUALIFY row_number() OVER (ORDER BY {ROW}) IN {first} ORDER BY {ROW}"
        sample = request.engine.sample(f"SELECT * EXCLUDE ({ROW}) {rows}", SAMPLE_ROWS)
        return self.failure(f"{self.format_count(count)} failed", int(count), sample)

    def _failed(self, finding: str) -> CheckOutcome:
        return self.failure(finding)
