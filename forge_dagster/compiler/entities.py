"""Object types and many-to-many links, which are built alike, and the links that references hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from forge_dagster.compiler.names import BrokenError, Names
from forge_dagster.errors import Findings, InvalidError, Place, suggest
from forge_dagster.ontology.conversion import property_type
from forge_dagster.ontology.links import Via
from forge_dagster.ontology.migration import heirs_of
from forge_dagster.ontology.model import Version
from forge_dagster.specs.identity import Identity
from forge_dagster.specs.ontology import ENDS, Link, ObjectType, Property, with_ends
from forge_dagster.specs.versions import TargetKey


@dataclass(frozen=True)
class Entity:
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
    def place(self) -> Place:
        return self.spec.at("link" if self.is_link else "object")

    @property
    def keys(self) -> tuple[str, ...]:
        return ENDS if isinstance(self.spec, Link) else (self.spec.key,)

    @property
    def identity(self) -> Identity | None:
        return self.spec.identity if isinstance(self.spec, ObjectType) else None

    @property
    def properties(self) -> dict[str, Property]:
        return with_ends(self.spec.between if isinstance(self.spec, Link) else (), self.spec.properties)

    def at(self, name: str, *path: str | int) -> Place:
        is_end = self.is_link and name in ENDS
        return self.spec.at("between") if is_end else self.spec.at("properties", name, *path)


@dataclass
class Ontology:
    """`one_to_one` holds the link that each such reference carries, by type and property.

    `versions` holds those of each entity whose migrations are sound, by its table.
    """

    names: Names
    entities: Mapping[str, Entity]
    one_to_one: dict[tuple[str, str], str] = field(default_factory=dict)
    versions: dict[str, list[Version]] = field(default_factory=dict)

    def object_type(self, name: str, place: Place) -> Entity:
        if entity := self.entities.get(f"objects.{name}"):
            return entity
        if self.names.is_broken(f"objects.{name}"):
            raise BrokenError
        types = (entity.name for entity in self.entities.values() if not entity.is_link)
        raise InvalidError(f'There is no object type "{name}".', place, suggest(name, types))

    def target_key(self, name: str, place: Place) -> TargetKey:
        target = self.object_type(name, place)
        if (key := target.properties.get(target.keys[0])) is None or key.type == "reference":
            raise BrokenError
        return TargetKey(key=target.keys[0], stored=property_type(key))

    def version(self, written: str, place: Place, user: str, namespace: str = "objects") -> tuple[str, Version]:
        """The type and the version that `Type@N` names."""
        name, _, number = written.partition("@")
        if namespace == "objects":
            self.object_type(name, place)
        if (versions := self.versions.get(f"{namespace}.{name}")) is None:
            raise BrokenError
        known = {str(version.number): version for version in versions}
        if not number:
            raise InvalidError(f"This has to name a version of {name}.", place, f"Write {name}@{len(versions)}.")
        if number not in known:
            raise InvalidError(f'{name} has no version "{number}".', place, f"The newest is {name}@{len(versions)}.")
        self.names.resolve(f"{namespace}.{written}", place, user)
        return name, known[number]

    def heirs(self, table: str, number: int, name: str) -> list[str]:
        """The properties of the present version that one of an earlier version flows into."""
        return heirs_of(self.versions[table][number - 1 :], [name])

    def via(self, link: Link) -> Via:
        """Also notes a one-to-one link, which its reference has to honour."""
        ends = [self.object_type(name, link.at("between", index)) for index, name in enumerate(link.between)]
        place, (type_name, _, name) = link.at("via"), (link.via or "").rpartition(".")
        allowed = link.between if link.cardinality == "one_to_one" else link.between[1:]
        if type_name not in allowed:
            if type_name in link.between:
                what = f"{link.link} goes from one {ends[0].name} to many {ends[1].name}, so {ends[1].name} holds it."
                raise InvalidError(
                    what, place, f"Write between: [{ends[1].name}, {ends[0].name}], or name another reference."
                )
            raise InvalidError(f'"{link.via}" is no property of {" or ".join(allowed)}.', place, "Write TYPE.PROPERTY.")
        at_end = type_name == link.between[1]
        other, holder = ends if at_end else reversed(ends)
        if (spec := holder.properties.get(name)) is None:
            raise InvalidError(f'{holder.name} has no property "{name}".', place, suggest(name, holder.properties))
        if spec.to != other.name:
            hint = f"Declare it as {{type: reference, to: {other.name}}}."
            raise InvalidError(f"{link.via} is no reference to {other.name}.", place, hint)
        if link.cardinality == "one_to_one":
            if spec.derived is not None:
                raise InvalidError(f"{link.via} is derived, so it cannot be kept one to one.", place, "Map it.")
            self.one_to_one[holder.name, name] = f"links.{link.link}"
        return Via(holder.table, (name, *holder.keys) if at_end else (*holder.keys, name), link.between)


def vet_key(entity: Entity, findings: Findings) -> None:
    if isinstance(entity.spec, Link):
        for end in entity.spec.properties.keys() & set(ENDS):
            findings.error(f"Every link has {end} already.", entity.spec.at("properties", end), "Remove it here.")
    elif (spec := entity.properties.get(key := entity.spec.key)) is None:
        findings.error(
            f'{entity.name} has no property "{key}".', entity.spec.at("key"), suggest(key, entity.properties)
        )
    elif spec.derived is not None or spec.type in ("geometry", "reference"):
        what = f"A {'derived property' if spec.derived else spec.type} cannot be the key."
        findings.error(
            what, entity.spec.at("key"), "Map the key as text or an integer. A mapping can compute it with sql."
        )
