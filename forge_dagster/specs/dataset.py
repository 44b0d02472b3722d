"""NAME.yaml: a dataset's description, expectations and unit tests."""

from datetime import date
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from forge_dagster.specs.base import ColumnType, Duration, Markings, Names, Spec
from forge_dagster.specs.config import EngineName, ReadSettings

Severity = Literal["abort", "warn"]


class Range(Spec):
    column: str
    min: Any = None
    max: Any = None

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("A range needs min, max or both.")
        return self


class References(Spec):
    column: Names
    to: Names
    """DATASET.COLUMN, once for each column."""

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        if len(self.column) != len(self.to) or {name.rpartition(".")[0] for name in self.to} != {self.table or None}:
            raise ValueError("Write to: as DATASET.COLUMN, of one dataset, once for each column.")
        return self

    @property
    def table(self) -> str:
        return self.to[0].rpartition(".")[0]

    @property
    def targets(self) -> tuple[str, ...]:
        return tuple(name.rpartition(".")[2] for name in self.to)


class Fresh(Spec):
    column: str
    within: Duration


class OneOf(Spec):
    column: str
    values: tuple[Any, ...] = Field(min_length=1)


class Matches(Spec):
    column: str
    pattern: str
    """A regular expression for the whole value."""


KINDS = ("unique", "not_null", "range", "references", "fresh", "one_of", "matches", "holds", "gx")


class Expect(Spec):
    """One condition on a dataset's rows."""

    unique: Names | None = None
    not_null: Names | None = None
    range: Range | None = None
    references: References | None = None
    fresh: Fresh | None = None
    one_of: OneOf | None = None
    matches: Matches | None = None
    holds: str | None = None
    """An SQL condition that no row may make false."""
    gx: dict[str, Any] | None = None
    """A Great Expectations expectation: its type and its arguments."""
    severity: Severity = "abort"
    name: str | None = Field(None, pattern=r"^[A-Za-z0-9_]+$")
    """The check's name in reports and in Dagster."""

    @property
    def kinds(self) -> list[str]:
        return [kind for kind in KINDS if getattr(self, kind) is not None]


class UnitTest(Spec):
    name: str
    given: dict[str, tuple[dict[str, Any], ...]] = {}
    """Rows of each input. An omitted column is NULL, and an omitted input is empty."""
    parameters: dict[str, Any] = {}
    then: tuple[dict[str, Any], ...]
    """The expected rows, in any order. Only the columns that they name are compared."""


class Partitioning(Spec):
    """Time partitions for Dagster to show and to backfill. Periods are in UTC, and a week starts on Monday."""

    column: str
    every: Literal["hour", "day", "week", "month", "year"]
    start: date


class DatasetSpec(Spec):
    description: str = ""
    key: Names = ()
    """Columns that must be unique together."""
    columns: dict[str, ColumnType] = {}
    """The types of a lookup table, or a contract for a transform."""
    read: ReadSettings | None = None
    """How to read a lookup table."""
    markings: dict[str, Markings] = {}
    """Those of each column, besides what it takes from lineage."""
    unmark: dict[str, Markings] = {}
    """The markings that each column does not take from what it is made of."""
    engine: EngineName | None = None
    """In place of the project's."""
    partition_by: Partitioning | None = None
    expect: tuple[Expect, ...] = ()
    tests: tuple[UnitTest, ...] = ()

    @field_validator("expect", "tests", mode="before")
    @classmethod
    def _none_yet(cls, value: Any) -> Any:
        return () if value is None else value
