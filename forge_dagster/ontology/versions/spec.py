"""Migrations, and the entries of ontology/versions.lock."""

from pydantic import Field

from forge_dagster.config.spec import Spec
from forge_dagster.ontology.matching.spec import Identity
from forge_dagster.ontology.spec import LINK_ENDS, Property, TypeBodySpec, YamlText, with_link_ends


class Migration(Spec):
    migration: str
    """An object type or a many-to-many link."""
    to: int = Field(ge=2)
    description: str = ""
    forward: dict[str, YamlText | None] = {}
    """SQL for the new version's properties, over those of the version before it. The others stay as they are."""
    backward: dict[str, YamlText | None] | None = None
    """SQL for the old version's properties, over the new one's. It keeps the old version readable."""


class TargetKey(Spec):
    """The key of the type that a reference points to, and its type in DuckDB."""

    key: str
    stored: str


class TypeDefinition(TypeBodySpec):
    """One version of an object type, which has a `key`, or of a link, which is `between` two types."""

    key: str | None = None
    between: tuple[str, ...] = ()
    identity: Identity | None = None
    targets: dict[str, TargetKey] = {}

    @property
    def keys(self) -> tuple[str, ...]:
        return LINK_ENDS if self.key is None else (self.key,)

    @property
    def all_properties(self) -> dict[str, Property]:
        return with_link_ends(self.between, self.properties)
