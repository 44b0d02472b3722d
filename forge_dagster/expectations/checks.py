"""The compiled expectations that are checked in SQL. Several kinds in YAML may compile to the same class."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from forge_dagster.core import datatypes
from forge_dagster.core.check_codes import CheckCode
from forge_dagster.core.errors import InvalidError
from forge_dagster.core.quoting import equal_on, ident, idents, literal
from forge_dagster.core.tables import InferredSchema
from forge_dagster.core.wording import pluralize
from forge_dagster.expectations.base import CAST_HINT, CheckedRows, CheckOutcome, Expectation
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.expression import Expression
from forge_dagster.store.records import now


@dataclass(frozen=True)
class RowCondition(Expectation):
    """A condition on each row by itself. All of a dataset's row conditions are counted in one scan."""

    #: SQL that is true for a failing row, such as `"amount" < 0`. A row for which it is NULL passes.
    violation: str
    #: The user's own SQL, if the condition was made from that.
    expression: Expression | None = None

    def failing_rows_sql(self, checked: CheckedRows) -> str:
        return f"FROM ({checked.rows}) WHERE {self.violation}"

    def new_failures_sql(self, checked: CheckedRows, added: str) -> str:
        return f"FROM ({added}) WHERE {self.violation}"

    @property
    def partition_columns(self) -> tuple[str, ...]:
        return ()

    def bind(self, engine: Engine, table: str, schemas: Mapping[str, InferredSchema]) -> None:
        if self.expression:
            self.expression.validate_against(engine, table, schemas[table], condition=True)
        else:
            super().bind(engine, table, schemas)


@dataclass(frozen=True)
class Unique(Expectation):
    """No two rows have the same values in `columns`. Every row of a group of duplicates fails."""

    #: Whether rows in which all of these columns are NULL count as duplicates of each other.
    includes_nulls: bool

    def failing_rows_sql(self, checked: CheckedRows) -> str:
        return self._rows_with_keys_sql(checked.rows, self._duplicate_keys_sql(checked.rows))

    def new_failures_sql(self, checked: CheckedRows, added: str) -> str:
        return self._duplicate_keys_sql(self._rows_with_keys_sql(checked.rows, added))

    @property
    def partition_columns(self) -> tuple[str, ...]:
        return self.columns

    def count_failing(self, checked: CheckedRows) -> int:
        duplicates = self._duplicate_keys_sql(checked.rows)
        return int(checked.engine.value(f"SELECT sum(_forge_copies) FROM ({duplicates})") or 0)

    def _duplicate_keys_sql(self, rows: str) -> str:
        """Return `SELECT id, count(*) AS _forge_copies FROM (...) WHERE ... GROUP BY id HAVING count(*) > 1`."""
        names = idents(self.columns)
        has_value = " OR ".join(f"{ident(name)} IS NOT NULL" for name in self.columns)
        is_counted = "true" if self.includes_nulls else has_value
        return (
            f"SELECT {names}, count(*) AS _forge_copies FROM ({rows}) WHERE {is_counted} "
            f"GROUP BY {names} HAVING count(*) > 1"
        )

    def _rows_with_keys_sql(self, rows: str, keys: str) -> str:
        return f"SELECT r.* FROM ({rows}) r SEMI JOIN ({keys}) k ON {equal_on(self.columns, 'r', 'k')}"


@dataclass(frozen=True)
class References(Expectation):
    """The values of `columns` occur in another table. A row with NULL in one of them passes."""

    table: str
    #: The column of that table for each of `columns`.
    targets: tuple[str, ...]

    def failing_rows_sql(self, checked: CheckedRows) -> str:
        return self.new_failures_sql(checked, checked.rows)

    def new_failures_sql(self, checked: CheckedRows, added: str) -> str:
        """Return `SELECT r.* FROM (...) r ANTI JOIN (...) t ON r.part = t.id WHERE r.part IS NOT NULL`."""
        columns = [f"r.{ident(column)}" for column in self.columns]
        targets = [f"t.{ident(target)}" for target in self.targets]
        referenced = checked.rows_of(self.table)
        both = f"SELECT {', '.join(columns + targets)} FROM ({added}) r, ({referenced}) t"
        types = dict(zip(columns + targets, (type_ for _, type_ in checked.engine.describe(both)), strict=True))
        equalities = []
        for column, target in zip(columns, targets, strict=True):
            if (types[column] == datatypes.TEXT) == (types[target] == datatypes.TEXT):
                equalities.append(f"{column} = {target}")
            else:
                # DuckDB would cast the text to the other type, and so round '1.4' to 1.
                equalities.append(f"{column}::TEXT = {target}::TEXT")
        has_values = " AND ".join(f"{column} IS NOT NULL" for column in columns)
        join_condition = " AND ".join(equalities)
        return f"SELECT r.* FROM ({added}) r ANTI JOIN ({referenced}) t ON {join_condition} WHERE {has_values}"

    @property
    def partition_columns(self) -> tuple[str, ...]:
        return ()

    def bind(self, engine: Engine, table: str, schemas: Mapping[str, InferredSchema]) -> None:
        for target in self.targets:
            schemas[self.table].require_column(target, self.table, self.location)
        super().bind(engine, table, schemas)


@dataclass(frozen=True)
class Fresh(Expectation):
    """The newest time in its one column is recent. A result that passes expires when that time becomes too old."""

    within: timedelta

    def evaluate(self, checked: CheckedRows, count: int | None = None) -> CheckOutcome:
        column = idents(self.columns)
        # A placeholder such as 9999-12-31 must not keep a dataset fresh.
        dated = f"FROM ({checked.rows}) WHERE {column}::TIMESTAMPTZ < {literal(now() + timedelta(days=1))}"
        seconds = checked.engine.value(f"SELECT epoch((SELECT max({column}::TIMESTAMPTZ) {dated}))")
        if seconds is None:
            return self.failure("no row has a time up to today")
        newest = datetime.fromtimestamp(0, UTC) + timedelta(seconds=seconds)
        if now() - newest <= self.within:
            return CheckOutcome(CheckCode.PASSED, expires_at=(newest + self.within).isoformat())
        sample = checked.engine.sample(f"{dated} ORDER BY {column} DESC", 1)
        return self.failure(f"the newest is from {newest:%Y-%m-%d %H:%M} UTC", failing_rows=1, sample=sample)

    def try_on_empty_table(self, checked: CheckedRows) -> None:
        [(_, type_)] = checked.engine.describe(f"SELECT {idents(self.columns)} FROM ({checked.rows})")
        if type_ not in datatypes.TIMES:
            message = f'fresh needs a date or timestamp, but "{self.columns[0]}" is {type_}.'
            raise InvalidError(message, self.location, CAST_HINT, fields={"column": self.columns[0]})


@dataclass(frozen=True)
class NoRowsListed(Expectation):
    """A check of an object type that fails if one of its private tables, such as its rejects, has matching rows."""

    #: The query for the failures. It reads the node's `referenced_table` under the name `listed`.
    query: str
    #: What one row of that query stands for, such as "object".
    noun: str
    #: The properties that it is about.
    properties: tuple[str, ...]

    def failing_rows_sql(self, checked: CheckedRows) -> str:
        assert self.node.referenced_table is not None
        return f"WITH listed AS ({checked.rows_of(self.node.referenced_table)}) {self.query}"

    @property
    def related_columns(self) -> tuple[str, ...]:
        return self.properties

    def format_count(self, count: int) -> str:
        return pluralize(count, self.noun)

    def bind(self, engine: Engine, table: str, schemas: Mapping[str, InferredSchema]) -> None:
        """Do nothing, because FORGE wrote both the query and the table that it reads."""


@dataclass(frozen=True)
class NoRowsSelected(Expectation):
    """A check of an object type whose failing rows are selected by a function."""

    #: Turns the query for some rows into the query for those that fail. It must judge each row by itself.
    pick: Callable[[Engine, str], str]

    def failing_rows_sql(self, checked: CheckedRows) -> str:
        return self.pick(checked.engine, checked.rows)

    def new_failures_sql(self, checked: CheckedRows, added: str) -> str:
        return self.pick(checked.engine, added)

    @property
    def partition_columns(self) -> tuple[str, ...]:
        return ()

    def try_on_empty_table(self, checked: CheckedRows) -> None:
        """Do nothing, because the compiler of the type has validated the SQL that the function uses."""
