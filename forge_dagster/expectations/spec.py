"""Expectations as users write them under `expect`."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from forge_dagster.config.spec import Duration, Names, Spec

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
