"""A `gx` expectation: how `forge check` validates it, and how it is checked on a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

from forge_dagster.core.errors import ErrorCode, ForgeError, InvalidError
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
#: FORGE selects the rows and chooses the format of the result itself.
_ARGUMENTS_NOT_PASSED_ON = ("row_condition", "condition_parser", "result_format")
#: The expectations that read no rows, but only the names of the columns or the type of one.
_ABOUT_COLUMN_NAMES = (
    "expect_column_to_exist",
    "expect_table_column_count_to_be_between",
    "expect_table_column_count_to_equal",
    "expect_table_columns_to_match_ordered_list",
    "expect_table_columns_to_match_set",
)
_ABOUT_COLUMN_TYPES = (
    "expect_column_type_to_be",
    "expect_column_values_to_be_in_type_list",
    "expect_column_values_to_be_of_type",
)


def columns_named(arguments: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the columns that an expectation's arguments name, each once."""
    names = []
    for key in _COLUMN_ARGUMENTS:
        if key in arguments:
            value = arguments[key]
            names += value if isinstance(value, list) else [value]
    return tuple(dict.fromkeys(map(str, names)))


@dataclass(frozen=True)
class GreatExpectation(Expectation):
    """An expectation of Great Expectations. It always reads the whole table."""

    # The library redirects the output of the whole process, and holds the rows outside of DuckDB's memory limit.
    is_safe_for_threads = False

    #: Such as "expect_column_mean_to_be_between".
    type: str
    #: As written in YAML, with parameters resolved.
    arguments: Mapping[str, Any]
    #: The table's schema under the table's name. `bind` leaves it here for `validate`.
    _bound: dict[str, InferredSchema] = field(default_factory=dict, compare=False)

    def bind(self, engine: Engine, table: str, schemas: Mapping[str, InferredSchema]) -> None:
        """Require only that the columns exist, since importing GX is slow. Other mistakes fail the check in a build."""
        self._bound[table] = schemas[table]
        if self.type not in _ABOUT_COLUMN_NAMES:
            for column in self.columns:
                schemas[table].require_column(column, table, self.location)

    def validate(self) -> None:
        """Let GX validate the arguments. If the column types are known, also prepare the input for an empty table."""
        try:
            condition = self._parse_arguments()
            for table, schema in self._bound.items():
                for column in self.columns:
                    schema.require_column(column, table, self.location)
                if self.type in INPUTS and self._can_try_on(schema, condition):
                    with Engine(Warehouse(Path()), reach=()) as engine:
                        request = self._request(engine, empty_table_sql(schema.columns), condition)
                        self._create_expectation(INPUTS[self.type](request))
        except ForgeError as error:
            [problem] = error.problems
            raise InvalidError.of(replace(problem, location=self.location)) from None

    def _can_try_on(self, schema: InferredSchema, condition: Any) -> bool:
        """Return whether the types of all columns that it may read are known. A condition may read any column."""
        if schema.guessed or not schema.columns:
            return False
        if schema.complete:
            return True
        return not condition and all(find_name(column, schema.columns) for column in self.columns)

    def _parse_arguments(self) -> Any:
        """Raise for a wrong type or argument, and return the `row_condition` as GX parses it, if there is one."""
        placeholders = {}
        if any(isinstance(self.arguments.get(name), str | date) for name in BOUNDS):
            # GX would refuse text, or a date beside a timestamp, although it will only get their ranks.
            placeholders = {name: 0 for name in BOUNDS if name in self.arguments}
        expectation = library.create_expectation(self.type, {**self.arguments, **placeholders})
        if self.type not in (*INPUTS, *_ABOUT_COLUMN_NAMES, *_ABOUT_COLUMN_TYPES):
            hint = "Write the check in SQL: as holds, or as a transform with its own expectations."
            if "like_pattern" in self.type:
                hint = f"Use a regular expression, or LIKE. {USE_HOLDS}"
            message = f"FORGE cannot run {self.type}, which does not work on pandas."
            raise InvalidError(message, hint=hint, code=ErrorCode.INVALID_SETTING, fields={"type": self.type})
        return expectation.row_condition if self.arguments.get("row_condition") else None

    def _request(self, engine: Engine, rows: str, condition: Any) -> InputRequest:
        """Number the rows, keep those that meet the condition, and return them with the arguments."""
        types = engine.columns(rows)
        columns = {name: Conditions(engine, rows, types).column(name) for name in self.columns}
        needed = types if condition else dict.fromkeys(column.name for column in columns.values())
        if needed:
            numbered = engine.materialize(f"SELECT {idents(needed)}, row_number() OVER () AS {ROW} FROM ({rows})")
            rows = f"FROM {numbered}"
        if condition:
            selected = engine.materialize(f"{rows} WHERE {Conditions(engine, rows, types).sql(condition)}")
            rows = f"FROM {selected}"
        return InputRequest(engine, rows, columns, self.arguments)

    def _create_expectation(self, gx_input: GxInput) -> Any:
        """Return the expectation that GX is to run on an input, whose arguments replace the written ones."""
        written = {name: value for name, value in self.arguments.items() if name not in _ARGUMENTS_NOT_PASSED_ON}
        return library.create_expectation(gx_input.type or self.type, {**written, **gx_input.arguments})

    def evaluate(self, checked: CheckedRows, count: int | None = None) -> CheckOutcome:
        engine = checked.engine
        condition = self._parse_arguments()
        if self.type in _ABOUT_COLUMN_NAMES:
            return self._check_column_names(list(engine.columns(checked.rows)))
        if self.type in _ABOUT_COLUMN_TYPES:
            return self._check_column_type(engine, checked.rows)
        with engine.scratch():
            return self._check_rows(engine, checked.rows, condition)

    def _check_column_names(self, names: Sequence[str]) -> CheckOutcome:
        # The case of a name does not count in FORGE, but does in GX. So it gets the names as the user wrote them.
        written = [*self.columns, *map(str, self.arguments.get("column_set") or ())]
        gx_input = GxInput({find_name(name, written) or name: [] for name in names})
        success, _ = library.run(self._create_expectation(gx_input), gx_input.columns)
        if success:
            return PASSED
        return self.failure(f"observed {len(names) if 'count' in self.type else names}")

    def _check_column_type(self, engine: Engine, rows: str) -> CheckOutcome:
        [(_, type_)] = engine.describe(f"SELECT {idents(self.columns)} FROM ({rows})")
        allowed = self.arguments.get("type_list", [self.arguments.get("type_")])
        if allowed is None or any(is_type_name_of(str(name), type_) for name in allowed):
            return PASSED
        return self.failure(f"observed {type_}")

    def _check_rows(self, engine: Engine, rows: str, condition: Any) -> CheckOutcome:
        request = self._request(engine, rows, condition)
        gx_input = INPUTS[self.type](request)
        success, result = library.run(self._create_expectation(gx_input), gx_input.columns)
        if success:
            return PASSED
        if "distinct_values" in self.type:
            return self._distinct_values_failure(request, gx_input, result)
        if "unexpected_count" in result:
            return self._rows_failure(request, result["unexpected_count"], result["partial_unexpected_index_list"])
        if condition and self.node.masks:
            # The condition may read a marked column, and what is observed under it would tell of that column.
            return self.failure("that does not hold")
        return self.failure(f"observed {gx_input.to_stored_value(result.get('observed_value'))}")

    def _distinct_values_failure(
        self, request: InputRequest, gx_input: GxInput, result: Mapping[str, Any]
    ) -> CheckOutcome:
        """Count the rows whose values are not in the set. GX only counts those values."""
        if not result.get("unexpected_count"):
            return self.failure(f"the column lacks {result['missing_count']} of these values")
        [ranks] = gx_input.columns.values()
        outside = ranks.index[ranks.notna() & ~ranks.isin(gx_input.arguments["value_set"] or [])]
        return self._rows_failure(request, len(outside), outside)

    def _rows_failure(self, request: InputRequest, count: int, positions: Sequence[int]) -> CheckOutcome:
        """Return a failure whose sample has the stored rows at these positions of the data frame."""
        row_numbers = literal([int(position) + 1 for position in positions[:SAMPLE_ROWS]])
        rows = f"{request.rows} QUALIFY row_number() OVER (ORDER BY {ROW}) IN {row_numbers} ORDER BY {ROW}"
        sample = request.engine.sample(f"SELECT * EXCLUDE ({ROW}) {rows}", SAMPLE_ROWS)
        return self.failure(f"{self.format_count(count)} failed", int(count), sample)
