"""The results of `forge lineage` and `forge impact`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ColumnLineage:
    """What a column is made from."""

    #: The columns of sources and lookup tables whose values flow into it.
    columns: list[str]
    #: The columns that these values pass through, in the order of building.
    through: list[str]
    #: The source columns that only decide which values flow, each with its ways, such as "filter" or "join".
    indirect: dict[str, list[str]]
    #: Those of `columns` and `indirect` for which the dependency is not certain.
    may_depend_on: list[str]
    markings: list[str]
    #: Each edge on the way, with the keys `from`, `from_column`, `to`, `to_column`, `way` and `sure`.
    edges: list[dict[str, object]]


@dataclass(frozen=True)
class Impact:
    """Everything that depends on a column."""

    columns: list[str]
    properties: list[str]
    rules: list[str]
    expectations: list[str]
    queries: list[str]
    actions: list[str]
    #: Those into which the column's values do not flow, each with the ways in which it affects them.
    indirect: dict[str, list[str]]
    #: Those for which the dependency is not certain.
    may_depend_on: list[str]
    #: As in `ColumnLineage`.
    edges: list[dict[str, object]]
