"""A mapping, checked against its type, with the place of each of its parts."""

from collections.abc import Mapping as Dict
from dataclasses import astuple, dataclass

from forge_dagster.core.digest import digest
from forge_dagster.core.errors import Location
from forge_dagster.ontology.model import CompiledField, CompiledMapping
from forge_dagster.ontology.spec import FieldSpec, MappingSpec
from forge_dagster.ontology.values.units import UnitScaling
from forge_dagster.sql.expression import Expression


@dataclass(frozen=True)
class ParsedField:
    """A feed with its parsed SQL and its change of unit."""

    spec: FieldSpec
    location: Location
    expression: Expression | None = None
    scaling: UnitScaling | None = None

    @property
    def code(self) -> list[object]:
        written = self.spec.model_dump(exclude={"sql", "unit", "values"}, exclude_defaults=True)
        values = sorted((self.spec.values or {}).items())
        return [
            written,
            values,
            self.expression and self.expression.fingerprint,
            self.scaling and astuple(self.scaling),
        ]

    @property
    def compiled(self) -> CompiledField:
        sql = self.expression.sql if self.expression else None
        return CompiledField(feed=self.spec.model_copy(update={"sql": sql}), scaling=self.scaling)


@dataclass(frozen=True)
class ParsedMapping:
    """`supplies` are by property as the mapping names them, and `about` holds those of its times and quality.

    `gives` has, for each property of the present version, the supplies that it is made from. Only a `pinned`
    mapping has other names for them, and a digest of the `migrations` that its rows go through.
    """

    spec: MappingSpec
    reads: str
    fields: Dict[str, ParsedField]
    metadata_fields: Dict[str, ParsedField]
    fields_by_property: Dict[str, tuple[ParsedField, ...]]
    pinned: int | None = None
    migrations_digest: str = ""

    @property
    def name(self) -> str:
        return self.spec.mapping

    @property
    def version(self) -> str:
        """The same for every way of writing the same mapping."""
        feeds = ([(name, each[name].code) for name in sorted(each)] for each in (self.fields, self.metadata_fields))
        return digest(self.reads, self.spec.key, *feeds, self.migrations_digest)[:12]

    @property
    def compiled(self) -> CompiledMapping:
        return CompiledMapping(
            name=self.name,
            version=self.version,
            dataset=self.reads,
            key=self.spec.key,
            supplies={name: each.compiled for name, each in self.fields.items()},
            about={name: each.compiled for name, each in self.metadata_fields.items()},
            pinned=self.pinned,
        )
