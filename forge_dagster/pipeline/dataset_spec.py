"""The file NAME.yaml, which gives a dataset its description, expectations, markings and unit tests."""

from datetime import date
from typing import Any, Literal

from pydantic import field_validator

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.config.settings import EngineName
from forge_dagster.config.spec import ColumnType, Markings, Names, Spec
from forge_dagster.core.table_names import find_name
from forge_dagster.expectations.kinds import Expect


class UnitTest(Spec):
    """An example of what a transform makes of some rows."""

    name: str
    given: dict[str, tuple[dict[str, Any], ...]] = {}
    """Rows of each input. An omitted column is NULL, and an omitted input is empty."""
    parameters: dict[str, Any] = {}
    """Values in place of those in parameters.yaml. $today is 2000-01-01, unless this has today."""
    then: tuple[dict[str, Any], ...]
    """The expected rows, in any order. Only the columns that they name are compared."""


class Partitioning(Spec):
    """Time partitions for Dagster to show and to backfill. Periods are in UTC, and a week starts on Monday."""

    column: str
    every: Literal["hour", "day", "week", "month", "year"]
    start: date


class DatasetSpec(Spec):
    """What is declared about a source, a lookup table or a transform."""

    description: str = ""
    descriptions: dict[str, str] = {}
    """What each column means."""
    tags: Names = ()
    """Labels by which commands select it, as in tag:finance."""
    key: Names = ()
    """Columns that must be unique together."""
    columns: dict[str, ColumnType] = {}
    """The types of a lookup table, or a contract for a transform."""
    read: ReadSettings | None = None
    """How to read a lookup table."""
    markings: dict[str, Markings] = {}
    """The markings of each column, in addition to those that it inherits along the lineage."""
    unmark: dict[str, Markings] = {}
    """The markings that each column does not inherit from the columns that it is made of."""
    view: bool = False
    """Do not store this SQL transform. Its query becomes part of those that read it."""
    engine: EngineName | None = None
    """The engine for this dataset, instead of the project's."""
    partition_by: Partitioning | None = None
    expect: tuple[Expect, ...] = ()
    tests: tuple[UnitTest, ...] = ()

    def description_of(self, column: str) -> str | None:
        written = find_name(column, self.descriptions)
        return self.descriptions[written] if written else None

    @field_validator("expect", "tests", mode="before")
    @classmethod
    def _allow_empty_key(cls, value: Any) -> Any:
        return () if value is None else value
