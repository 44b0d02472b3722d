"""What `forge lineage` and `forge impact` return."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ColumnLineage:
    """`columns` are those of sources and lookup tables whose values flow in, and `indirect` those that only decide
    which do, each with its ways. `may_depend_on` names those of either kind that are not certain.

    `through` lists the columns that the values pass. `edges` holds each step, from a dataset and column to another.
    """

    columns: list[str]
    through: list[str]
    indirect: dict[str, list[str]]
    may_depend_on: list[str]
    markings: list[str]
    edges: list[dict[str, object]]


@dataclass(frozen=True)
class Impact:
    """`indirect` names what the column's values do not flow into, with its ways. `may_depend_on` is not certain."""

    columns: list[str]
    properties: list[str]
    rules: list[str]
    expectations: list[str]
    queries: list[str]
    actions: list[str]
    indirect: dict[str, list[str]]
    may_depend_on: list[str]
    edges: list[dict[str, object]]
