"""Migrations, and the entries of ontology/versions.lock."""

from pydantic import Field

from forge_dagster.specs.base import Spec
from forge_dagster.specs.identity import Identity
from forge_dagster.specs.ontology import ENDS, Described, Property, Text, with_ends


class Migration(Spec):
    migration: str
    """An object type or a many-to-many link."""
    to: int = Field(ge=2)
    description: str = ""
    forward: dict[str, Text | None] = {}
    """SQL for the new version's properties, over those of the version before it. The others stay as they are."""
    backward: dict[str, Text | None] | None = None
    """SQL for the old version's properties, over the new one's. It keeps the old version readable."""


class TargetKey(Spec):
    """The key of the type that a reference points to, and its type in DuckDB."""

    key: str
    stored: str


class Form(Described):
    """One version of an object type, which has a `key`, or of a link, which is `between` two types."""

    key: str | None = None
    between: tuple[str, ...] = ()
    identity: Identity | None = None
    targets: dict[str, TargetKey] = {}

    @property
    def keys(self) -> tuple[str, ...]:
        return ENDS if self.key is None else (self.key,)

    @property
    def all_properties(self) -> dict[str, Property]:
        return with_ends(self.between, self.properties)
