"""One-to-one and one-to-many links. They have no records of their own, but are read from a reference property."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from forge_dagster.core.quoting import ident
from forge_dagster.ontology.spec import LINK_ENDS


@dataclass(frozen=True)
class ReferenceLink:
    """A link that is two columns of an object type: its key, and one of its references."""

    #: The table of the type that has the reference.
    table: str
    #: The properties of that type which give `from_key` and `to_key`.
    columns: tuple[str, ...]
    #: The types at the two ends.
    between: tuple[str, ...]

    @property
    def notes(self) -> dict[str, Any]:
        """The form in which the link's state stores it."""
        return {"via": self.table, "columns": list(self.columns), "between": list(self.between)}

    @classmethod
    def from_notes(cls, notes: Mapping[str, Any]) -> Self | None:
        """Return the link that a state stores, or None if the state is of something else."""
        if "via" not in notes:
            return None
        return cls(notes["via"], tuple(notes["columns"]), tuple(notes["between"]))

    def links_sql(self, objects: str) -> str:
        """Return the query for the links, given a table or a query in parentheses for the objects.

        For example: SELECT o."owner" AS from_key, o."id" AS to_key FROM objects.Part o WHERE o."owner" IS NOT NULL ...
        """
        ends = ", ".join(f"o.{ident(name)} AS {end}" for name, end in zip(self.columns, LINK_ENDS, strict=True))
        has_both_ends = " AND ".join(f"o.{ident(name)} IS NOT NULL" for name in self.columns)
        return f"SELECT {ends} FROM {objects} o WHERE {has_both_ends}"
