"""The built-in expectations, each as SQL for its failing rows. Only not_null and key object to NULL."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from forge_dagster.core import datatypes
from forge_dagster.core.errors import InvalidError, Location
from forge_dagster.core.quoting import ident, idents, literal, same
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import InferredSchema
from forge_dagster.core.wording import pluralize
from forge_dagster.expectations.fingerprint import CheckNode
from forge_dagster.sql.engine import Engine, SqlError, empty_table_sql
from forge_dagster.sql.expression import Expression
from forge_dagster.store.records import now

SAMPLE_ROWS = 5


@dataclass(frozen=True)
class CheckedRows:
    """The rows under check, as a query, and a way to those of other tables."""

    engine: Engine
    rows: str
    rows_of: Callable[[str], str]


@dataclass(frozen=True)
class CheckOutcome:
    passed: bool
    failing_rows: int = 0
    detail: str = ""
    sample: list[dict[str, str | None]] = field(default_factory=list)
    expires_at: str | None = None


PASSED = CheckOutcome(passed=True)


@dataclass(frozen=True)
class Expectation:
    """`says` completes the sentence "Expected ..." and `columns` are those that must exist."""

    node: CheckNode
    location: Location
    requirement: str
    columns: tuple[str, ...]

    @property
    def related_columns(self) -> tuple[str, ...]:
        """The columns that it is about."""
        return self.columns

    @property
    def partition_columns(self) -> tuple[str, ...] | None:
        """It holds if it does for each share of the rows, where those that agree in these columns are in one.

        None if shares do not tell.
        """
        return None

    def bind(self, engine: Engine, table: str, schemas: Mapping[str, InferredSchema]) -> None:
        """Refuse an expectation that cannot be evaluated on these columns, as far as they are known."""
        for column in self.columns:
            schemas[table].require_column(column, table, self.location)
        known = not schemas[table].guessed and all(find_name(column, schemas[table].columns) for column in self.columns)
        if (
            known
            and schemas[table].columns
            and (self.node.referenced_table is None or schemas[self.node.referenced_table].complete)
        ):
            try:
                self._try(
                    CheckedRows(
                        engine,
                        empty_table_sql(schemas[table].columns),
                        lambda other: empty_table_sql(schemas[other].columns),
                    )
                )
            except SqlError as error:
                hint = "Declare the column's type, or cast it in the transform."
                raise InvalidError(f"{self.node.name} cannot be checked: {error}", self.location, hint) from None

    def _try(self, subject: CheckedRows) -> None:
        subject.engine.describe(self.failing_rows_sql(subject))

    def validate(self) -> None:
        """What `forge check` verifies beyond `bind`, because it is too slow for every build."""

    def failing_rows_sql(self, subject: CheckedRows) -> str:
        raise NotImplementedError

    def new_failures_sql(self, subject: CheckedRows, added: str) -> str | None:
        """If it held before a change that added these rows: a query that is empty only if it still holds."""
        return None

    def count_failing(self, subject: CheckedRows) -> int:
        return subject.engine.count(self.failing_rows_sql(subject))

    def evaluate(self, subject: CheckedRows, count: int | None = None) -> CheckOutcome:
        count = self.count_failing(subject) if count is None else count
        if not count:
            return PASSED
        checked = idents(self.columns)
        picks = f"{checked}, * EXCLUDE ({checked})" if checked else "*"
        sample = subject.engine.sample(
            f"SELECT {picks} FROM ({self.failing_rows_sql(subject)}) ORDER BY ALL", SAMPLE_ROWS
        )
        return CheckOutcome(False, count, f"Expected {self.requirement}, but {self._counted(count)} failed.", sample)

    def _counted(self, count: int) -> str:
        return pluralize(count, "row")


@dataclass(frozen=True)
class RowCondition(Expectation):
    """`violation` is true of a failing row."""

    violation: str
    expression: Expression | None = None

    @property
    def partition_columns(self) -> tuple[str, ...]:
        return ()

    def bind(self, engine: Engine, table: str, schemas: Mapping[str, InferredSchema]) -> None:
        if self.expression:
            self.expression.validate_against(engine, table, schemas[table], condition=True)
        else:
            super().bind(engine, table, schemas)

    def failing_rows_sql(self, subject: CheckedRows) -> str:
        return f"FROM ({subject.rows}) WHERE {self.violation}"

    def new_failures_sql(self, subject: CheckedRows, added: str) -> str:
        return f"FROM ({added}) WHERE {self.violation}"


@dataclass(frozen=True)
class Unique(Expectation):
    """Every row of a group of duplicates fails."""

    nulls_count: bool

    @property
    def partition_columns(self) -> tuple[str, ...]:
        return self.columns

    def _duplicates(self, rows: str) -> str:
        filled = "true" if self.nulls_count else " OR ".join(f"{ident(name)} IS NOT NULL" for name in self.columns)
        names = idents(self.columns)
        groups = f"SELECT {names}, count(*) AS _forge_copies FROM ({rows}) WHERE {filled} GROUP BY {names}"
        return f"{groups} HAVING count(*) > 1"

    def _among(self, rows: str, keys: str) -> str:
        return f"SELECT r.* FROM ({rows}) r SEMI JOIN ({keys}) k ON {same(self.columns, 'r', 'k')}"

    def failing_rows_sql(self, subject: CheckedRows) -> str:
        return self._among(subject.rows, self._duplicates(subject.rows))

    def new_failures_sql(self, subject: CheckedRows, added: str) -> str:
        return self._duplicates(self._among(subject.rows, added))

    def count_failing(self, subject: CheckedRows) -> int:
        return int(subject.engine.value(f"SELECT sum(_forge_copies) FROM ({self._duplicates(subject.rows)})") or 0)


@dataclass(frozen=True)
class References(Expectation):
    table: str
    targets: tuple[str, ...]

    @property
    def partition_columns(self) -> tuple[str, ...]:
        return ()

    def bind(self, engine: Engine, table: str, schemas: Mapping[str, InferredSchema]) -> None:
        for target in self.targets:
            schemas[self.table].require_column(target, self.table, self.location)
        super().bind(engine, table, schemas)

    def failing_rows_sql(self, subject: CheckedRows) -> str:
        return self.new_failures_sql(subject, subject.rows)

    def new_failures_sql(self, subject: CheckedRows, added: str) -> str:
        own = [f"r.{ident(column)}" for column in self.columns]
        other = [f"t.{ident(target)}" for target in self.targets]
        both = f"SELECT {', '.join(own + other)} FROM ({added}) r, ({subject.rows_of(self.table)}) t"
        is_text = [type_ == datatypes.TEXT for _, type_ in subject.engine.describe(both)]
        # DuckDB would cast the text instead, and round '1.4' to 1.
        casts = ["::TEXT" * (one != two) for one, two in zip(is_text, is_text[len(own) :], strict=False)]
        match = " AND ".join(f"{one}{cast} = {two}{cast}" for one, two, cast in zip(own, other, casts, strict=True))
        filled = " AND ".join(f"r.{ident(column)} IS NOT NULL" for column in self.columns)
        return f"SELECT r.* FROM ({added}) r ANTI JOIN ({subject.rows_of(self.table)}) t ON {match} WHERE {filled}"


@dataclass(frozen=True)
class Fresh(Expectation):
    within: timedelta

    def _try(self, subject: CheckedRows) -> None:
        [(_, type_)] = subject.engine.describe(f"SELECT {idents(self.columns)} FROM ({subject.rows})")
        if type_ not in datatypes.TIMES:
            message = f'fresh needs a date or timestamp, but "{self.columns[0]}" is {type_}.'
            raise InvalidError(message, self.location, "Declare the column's type, or cast it in the transform.")

    def evaluate(self, subject: CheckedRows, count: int | None = None) -> CheckOutcome:
        column = idents(self.columns)
        # A placeholder such as 9999-12-31 must not keep a dataset fresh.
        dated = f"FROM ({subject.rows}) WHERE {column}::TIMESTAMPTZ < {literal(now() + timedelta(days=1))}"
        latest = f"SELECT max({column}::TIMESTAMPTZ) {dated}"
        seconds = subject.engine.value(f"SELECT epoch(({latest}))")
        if seconds is None:
            return CheckOutcome(False, 0, f"Expected {self.requirement}, but no row has a time up to today.")
        newest = datetime.fromtimestamp(0, UTC) + timedelta(seconds=seconds)
        if now() - newest <= self.within:
            return CheckOutcome(True, expires_at=(newest + self.within).isoformat())
        sample = subject.engine.sample(f"{dated} ORDER BY {column} DESC", 1)
        return CheckOutcome(
            False, 1, f"Expected {self.requirement}, but the newest is from {newest:%Y-%m-%d %H:%M} UTC.", sample
        )


@dataclass(frozen=True)
class NoRowsListed(Expectation):
    """Fails with the rows of `query`, which reads the table that its node refers to as `listed`."""

    query: str
    noun: str
    properties: tuple[str, ...]

    @property
    def related_columns(self) -> tuple[str, ...]:
        return self.properties

    def bind(self, engine: Engine, table: str, schemas: Mapping[str, InferredSchema]) -> None:
        return

    def failing_rows_sql(self, subject: CheckedRows) -> str:
        return f"WITH listed AS ({subject.rows_of(self.node.referenced_table or '')}) {self.query}"

    def _counted(self, count: int) -> str:
        return pluralize(count, self.noun)


@dataclass(frozen=True)
class NoRowsSelected(Expectation):
    """Fails with the rows that a function picks, each by itself, from the dataset's."""

    pick: Callable[[Engine, str], str]

    @property
    def partition_columns(self) -> tuple[str, ...]:
        return ()

    def _try(self, subject: CheckedRows) -> None:
        """The code that makes it has bound it."""

    def failing_rows_sql(self, subject: CheckedRows) -> str:
        return self.pick(subject.engine, subject.rows)

    def new_failures_sql(self, subject: CheckedRows, added: str) -> str:
        return self.pick(subject.engine, added)
