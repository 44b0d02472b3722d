"""A link that a reference holds: two columns of the objects that have it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from forge_dagster.core.quoting import ident
from forge_dagster.ontology.spec import LINK_ENDS


@dataclass(frozen=True)
class ReferenceLink:
    """`columns` are the properties that give from_key and to_key, and `between` their types."""

    table: str
    columns: tuple[str, ...]
    between: tuple[str, ...]

    @property
    def notes(self) -> dict[str, Any]:
        return {"via": self.table, "columns": list(self.columns), "between": list(self.between)}

    @classmethod
    def from_notes(cls, notes: Mapping[str, Any]) -> Self | None:
        return cls(notes["via"], tuple(notes["columns"]), tuple(notes["between"])) if "via" in notes else None

    def links_sql(self, objects: str) -> str:
        picks = ", ".join(f"o.{ident(name)} AS {end}" for name, end in zip(self.columns, LINK_ENDS, strict=True))
        return (
            f"SELECT {picks} FROM {objects} o WHERE {' AND '.join(f'o.{ident(n)} IS NOT NULL' for n in self.columns)}"
        )
