"""The YAML of migrations, and of the entries in ontology/versions.lock."""

from pydantic import Field

from forge_dagster.config.spec import Spec
from forge_dagster.ontology.matching.spec import Identity
from forge_dagster.ontology.spec import LINK_ENDS, Property, TypeBodySpec, YamlText, with_link_ends


class Migration(Spec):
    """How the data of a type gets from one version to the next, and back."""

    migration: str
    """An object type or a many-to-many link."""
    to: int = Field(ge=2)
    description: str = ""
    forward: dict[str, YamlText | None] = {}
    """SQL for the new version's properties, over those of the version before it. The others stay as they are."""
    backward: dict[str, YamlText | None] | None = None
    """SQL for the old version's properties, over the new one's. It keeps the old version readable."""


class TargetKey(Spec):
    """The key of the type that a reference points to."""

    key: str
    """The name of the key property."""
    stored: str
    """Its DuckDB type."""


class TypeDefinition(TypeBodySpec):
    """One version in the lock file: of an object type, which has a `key`, or of a link `between` two types."""

    key: str | None = None
    between: tuple[str, ...] = ()
    identity: Identity | None = None
    targets: dict[str, TargetKey] = {}
    """For each reference, the key that its target had then. A new key there is a new version here too."""

    @property
    def keys(self) -> tuple[str, ...]:
        return LINK_ENDS if self.key is None else (self.key,)

    @property
    def all_properties(self) -> dict[str, Property]:
        """The declared properties, and the ends of a link."""
        return with_link_ends(self.between, self.properties)
