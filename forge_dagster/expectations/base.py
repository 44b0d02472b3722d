"""What a compiled expectation is, what it is checked on, and what comes of that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from forge_dagster.core.check_codes import CheckCode
from forge_dagster.core.errors import Fields, InvalidError, Location
from forge_dagster.core.quoting import idents
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import InferredSchema
from forge_dagster.core.wording import pluralize
from forge_dagster.expectations.fingerprint import CheckNode
from forge_dagster.sql.engine import Engine, SqlError, empty_table_sql

#: How many failing rows a result keeps as examples.
SAMPLE_ROWS = 5
CAST_HINT = "Declare the column's type, or cast it in the transform."

#: Some rows, with each value as text.
Sample = list[dict[str, str | None]]


@dataclass(frozen=True)
class CheckedRows:
    """The rows that an expectation is checked on."""

    engine: Engine
    #: The query for those rows.
    rows: str
    #: Returns the query for the rows of another table, given its name.
    rows_of: Callable[[str], str]


@dataclass(frozen=True)
class CheckOutcome:
    """What checking an expectation found. `evaluate` stores it as a `CheckResult`, which explains the fields."""

    code: CheckCode
    detail: str = ""
    failing_rows: int = 0
    sample: Sample = field(default_factory=list)
    expires_at: str | None = None
    fields: Fields = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return self.code is CheckCode.PASSED


PASSED = CheckOutcome(CheckCode.PASSED)


@dataclass(frozen=True)
class Expectation:
    """A compiled expectation.

    A subclass implements `failing_rows_sql`. One that is about the dataset as a whole overrides `evaluate` and
    `try_on_empty_table` instead. `new_failures_sql` and `partition_columns` are optional, and only save time.
    """

    #: Whether it may be checked on a worker's thread, while other steps run.
    is_safe_for_threads: ClassVar[bool] = True

    node: CheckNode
    location: Location
    #: Completes the sentence "Expected ...". Some kinds digest it, so rewording it has their datasets checked again.
    requirement: str
    #: The columns that the dataset must have. A sample shows them first.
    columns: tuple[str, ...]

    def failing_rows_sql(self, checked: CheckedRows) -> str:
        """Return the query for the rows that break the expectation."""
        raise NotImplementedError

    def new_failures_sql(self, checked: CheckedRows, added: str) -> str | None:
        """Return a query that is empty only if the expectation still holds, given that it held before a change.

        `added` is the query for the rows that the change added. With None, all rows are checked after every change.
        """
        return None

    @property
    def partition_columns(self) -> tuple[str, ...] | None:
        """The columns by which Spark may split the rows, so that the expectation holds if it does in each partition.

        An empty tuple allows any split. None means that the rows must be checked all together.
        """
        return None

    @property
    def related_columns(self) -> tuple[str, ...]:
        """The columns that it is about, for lineage and for masking."""
        return self.columns

    def evaluate(self, checked: CheckedRows, count: int | None = None) -> CheckOutcome:
        """Check the rows. `count` is the number of failing rows, if the caller has already counted them."""
        if count is None:
            count = self.count_failing(checked)
        if not count:
            return PASSED
        names = idents(self.columns)
        select_list = f"{names}, * EXCLUDE ({names})" if names else "*"
        failing = f"SELECT {select_list} FROM ({self.failing_rows_sql(checked)}) ORDER BY ALL"
        return self.failure(f"{self.format_count(count)} failed", count, checked.engine.sample(failing, SAMPLE_ROWS))

    def count_failing(self, checked: CheckedRows) -> int:
        return checked.engine.count(self.failing_rows_sql(checked))

    def format_count(self, count: int) -> str:
        """Return the number of failures with its noun, such as "3 rows"."""
        return pluralize(count, "row")

    def failure(self, finding: str, failing_rows: int = 0, sample: Sample | None = None) -> CheckOutcome:
        """Return the outcome for data that breaks the expectation. `finding` completes "Expected ..., but ...".

        The finding may quote values. The build replaces it if the expectation is about a marked column.
        """
        code = CheckCode.FAILING_ROWS if failing_rows else CheckCode.FAILING_DATASET
        return CheckOutcome(code, f"Expected {self.requirement}, but {finding}.", failing_rows, sample or [])

    def bind(self, engine: Engine, table: str, schemas: Mapping[str, InferredSchema]) -> None:
        """Raise if the expectation does not fit the table's columns, as far as those are known before a build."""
        for column in self.columns:
            schemas[table].require_column(column, table, self.location)
        if not self._are_types_known(table, schemas):
            return

        def no_rows_of(name: str) -> str:
            return empty_table_sql(schemas[name].columns)

        try:
            self.try_on_empty_table(CheckedRows(engine, no_rows_of(table), no_rows_of))
        except SqlError as error:
            raise InvalidError(f"{self.node.name} cannot be checked: {error}", self.location, CAST_HINT) from None

    def _are_types_known(self, table: str, schemas: Mapping[str, InferredSchema]) -> bool:
        schema, referenced = schemas[table], self.node.referenced_table
        if schema.guessed or not schema.columns:
            return False
        if not all(find_name(column, schema.columns) for column in self.columns):
            return False
        return referenced is None or schemas[referenced].complete

    def try_on_empty_table(self, checked: CheckedRows) -> None:
        """Raise if the check cannot work with the types of these columns."""
        checked.engine.describe(self.failing_rows_sql(checked))

    def validate(self) -> None:
        """Raise for mistakes that take too long to find in every build. `forge check` calls this after `bind`."""
