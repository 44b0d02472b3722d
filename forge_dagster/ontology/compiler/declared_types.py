"""Object types and many-to-many links, which are built alike, and the links that references hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from forge_dagster.core.errors import Diagnostics, InvalidError, Location
from forge_dagster.core.wording import suggest
from forge_dagster.ontology.links import ReferenceLink
from forge_dagster.ontology.matching.spec import Identity
from forge_dagster.ontology.model import TypeVersion
from forge_dagster.ontology.spec import LINK_ENDS, Link, ObjectType, Property, with_link_ends
from forge_dagster.ontology.values.conversion import storage_type
from forge_dagster.ontology.versions.record_migration import successor_properties
from forge_dagster.ontology.versions.spec import TargetKey
from forge_dagster.pipeline.table_registry import AlreadyReportedError, TableRegistry


@dataclass(frozen=True)
class DeclaredType:
    """A link's ends are references, and together its key."""

    spec: ObjectType | Link

    @property
    def is_link(self) -> bool:
        return isinstance(self.spec, Link)

    @property
    def name(self) -> str:
        return self.spec.link if isinstance(self.spec, Link) else self.spec.object

    @property
    def table(self) -> str:
        return f"{'links' if self.is_link else 'objects'}.{self.name}"

    @property
    def location(self) -> Location:
        return self.spec.at("link" if self.is_link else "object")

    @property
    def keys(self) -> tuple[str, ...]:
        return LINK_ENDS if isinstance(self.spec, Link) else (self.spec.key,)

    @property
    def identity(self) -> Identity | None:
        return self.spec.identity if isinstance(self.spec, ObjectType) else None

    @property
    def properties(self) -> dict[str, Property]:
        return with_link_ends(self.spec.between if isinstance(self.spec, Link) else (), self.spec.properties)

    def at(self, name: str, *path: str | int) -> Location:
        is_end = self.is_link and name in LINK_ENDS
        return self.spec.at("between") if is_end else self.spec.at("properties", name, *path)


@dataclass
class Ontology:
    """`one_to_one` holds the link that each such reference carries, by type and property.

    `versions` holds those of each entity whose migrations are sound, by its table.
    """

    names: TableRegistry
    types: Mapping[str, DeclaredType]
    one_to_one: dict[tuple[str, str], str] = field(default_factory=dict)
    versions: dict[str, list[TypeVersion]] = field(default_factory=dict)

    def object_type(self, name: str, location: Location) -> DeclaredType:
        if entity := self.types.get(f"objects.{name}"):
            return entity
        if self.names.is_broken(f"objects.{name}"):
            raise AlreadyReportedError
        types = (entity.name for entity in self.types.values() if not entity.is_link)
        raise InvalidError(f'There is no object type "{name}".', location, suggest(name, types))

    def target_key(self, name: str, location: Location) -> TargetKey:
        target = self.object_type(name, location)
        if (key := target.properties.get(target.keys[0])) is None or key.type == "reference":
            raise AlreadyReportedError
        return TargetKey(key=target.keys[0], stored=storage_type(key))

    def resolve_version(
        self, written: str, location: Location, user: str, namespace: str = "objects"
    ) -> tuple[str, TypeVersion]:
        """The type and the version that `Type@N` names."""
        name, _, number = written.partition("@")
        if namespace == "objects":
            self.object_type(name, location)
        if (versions := self.versions.get(f"{namespace}.{name}")) is None:
            raise AlreadyReportedError
        known = {str(version.number): version for version in versions}
        if not number:
            raise InvalidError(f"This has to name a version of {name}.", location, f"Write {name}@{len(versions)}.")
        if number not in known:
            raise InvalidError(f'{name} has no version "{number}".', location, f"The newest is {name}@{len(versions)}.")
        self.names.resolve(f"{namespace}.{written}", location, user)
        return name, known[number]

    def successors(self, table: str, number: int, name: str) -> list[str]:
        """The properties of the present version that one of an earlier version flows into."""
        return successor_properties(self.versions[table][number - 1 :], [name])

    def compile_reference_link(self, link: Link) -> ReferenceLink:
        """Also notes a one-to-one link, which its reference has to honour."""
        ends = [self.object_type(name, link.at("between", index)) for index, name in enumerate(link.between)]
        location, (type_name, _, name) = link.at("via"), (link.via or "").rpartition(".")
        allowed = link.between if link.cardinality == "one_to_one" else link.between[1:]
        if type_name not in allowed:
            if type_name in link.between:
                message = (
                    f"{link.link} goes from one {ends[0].name} to many {ends[1].name}, so {ends[1].name} holds it."
                )
                raise InvalidError(
                    message, location, f"Write between: [{ends[1].name}, {ends[0].name}], or name another reference."
                )
            raise InvalidError(
                f'"{link.via}" is no property of {" or ".join(allowed)}.', location, "Write TYPE.PROPERTY."
            )
        at_end = type_name == link.between[1]
        other, holder = ends if at_end else reversed(ends)
        if (spec := holder.properties.get(name)) is None:
            raise InvalidError(f'{holder.name} has no property "{name}".', location, suggest(name, holder.properties))
        if spec.to != other.name:
            hint = f"Declare it as {{type: reference, to: {other.name}}}."
            raise InvalidError(f"{link.via} is no reference to {other.name}.", location, hint)
        if link.cardinality == "one_to_one":
            if spec.derived is not None:
                raise InvalidError(f"{link.via} is derived, so it cannot be kept one to one.", location, "Map it.")
            self.one_to_one[holder.name, name] = f"links.{link.link}"
        return ReferenceLink(holder.table, (name, *holder.keys) if at_end else (*holder.keys, name), link.between)


def validate_key(entity: DeclaredType, diagnostics: Diagnostics) -> None:
    if isinstance(entity.spec, Link):
        for end in entity.spec.properties.keys() & set(LINK_ENDS):
            diagnostics.error(f"Every link has {end} already.", entity.spec.at("properties", end), "Remove it here.")
    elif (spec := entity.properties.get(key := entity.spec.key)) is None:
        diagnostics.error(
            f'{entity.name} has no property "{key}".', entity.spec.at("key"), suggest(key, entity.properties)
        )
    elif spec.derived is not None or spec.type in ("geometry", "reference"):
        message = f"A {'derived property' if spec.derived else spec.type} cannot be the key."
        diagnostics.error(
            message, entity.spec.at("key"), "Map the key as text or an integer. A mapping can compute it with sql."
        )
