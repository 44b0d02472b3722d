"""A mapping that has been checked against its type, and still knows where each of its parts was written.

A mapping has three forms. `MappingSpec` is the YAML. `ParsedMapping` adds the parsed SQL, for errors and digests.
`CompiledMapping` is the part that is stored with the type, and that queries are generated from.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from forge_dagster.core.digest import digest
from forge_dagster.core.errors import Location
from forge_dagster.ontology.model import CompiledField, CompiledMapping
from forge_dagster.ontology.spec import FieldSpec, MappingSpec
from forge_dagster.ontology.values.units import UnitScaling
from forge_dagster.sql.expression import Expression


@dataclass(frozen=True)
class ParsedField:
    """How a mapping computes one value."""

    spec: FieldSpec
    location: Location
    #: Set if it is given as `sql`.
    expression: Expression | None = None
    #: Set if the value has to be converted to another unit.
    scaling: UnitScaling | None = None

    @property
    def code(self) -> list[object]:
        """What goes into digests. It is the same for every way of writing the same field."""
        settings = self.spec.model_dump(exclude={"sql", "unit", "values"}, exclude_defaults=True)
        translations = sorted((self.spec.values or {}).items())
        sql = self.expression.fingerprint if self.expression else None
        scaling = (self.scaling.factor, self.scaling.offset, self.scaling.divisor) if self.scaling else None
        return [settings, translations, sql, scaling]

    @property
    def compiled(self) -> CompiledField:
        sql = self.expression.sql if self.expression else None
        return CompiledField(feed=self.spec.model_copy(update={"sql": sql}), scaling=self.scaling)


@dataclass(frozen=True)
class ParsedMapping:
    """A valid mapping with its parsed fields."""

    spec: MappingSpec
    #: The table that it reads.
    reads: str
    #: Its fields, under the names of properties that it uses itself.
    fields: Mapping[str, ParsedField]
    #: Its fields for `valid_from`, `valid_to` and `quality`, as far as it has them.
    metadata_fields: Mapping[str, ParsedField]
    #: For each property of the current version that it gives, the fields that go into it. Unless the mapping is
    #: pinned, that is the one field of the same name.
    fields_by_property: Mapping[str, tuple[ParsedField, ...]]
    #: The version of the type that it gives, if its rows must be migrated from there to the current one.
    pinned: int | None = None
    #: A digest of those migrations.
    migrations_digest: str = ""

    @property
    def name(self) -> str:
        return self.spec.mapping

    @property
    def aborts(self) -> bool:
        """Whether one invalid row keeps the whole type from being published."""
        return self.spec.on_invalid == "abort"

    @property
    def version(self) -> str:
        """A short digest that is the same for every way of writing the same mapping."""
        fields, metadata_fields = _code_of(self.fields), _code_of(self.metadata_fields)
        return digest(self.reads, self.spec.key, fields, metadata_fields, self.migrations_digest)[:12]

    @property
    def compiled(self) -> CompiledMapping:
        return CompiledMapping(
            name=self.name,
            version=self.version,
            dataset=self.reads,
            key=self.spec.key,
            supplies={name: field.compiled for name, field in self.fields.items()},
            about={name: field.compiled for name, field in self.metadata_fields.items()},
            pinned=self.pinned,
        )


def _code_of(fields: Mapping[str, ParsedField]) -> list[tuple[str, list[object]]]:
    return [(name, fields[name].code) for name in sorted(fields)]
