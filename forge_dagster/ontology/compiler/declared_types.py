"""The object types and links that a project declares, and how the other documents look them up by name."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from forge_dagster.core.errors import Diagnostics, ErrorCode, InvalidError, Location
from forge_dagster.core.table_names import Namespace
from forge_dagster.core.wording import suggest
from forge_dagster.ontology.compiler.properties import unknown_property_error
from forge_dagster.ontology.links import ReferenceLink
from forge_dagster.ontology.matching.spec import Identity
from forge_dagster.ontology.model import TypeVersion
from forge_dagster.ontology.spec import LINK_ENDS, Link, ObjectType, Property, with_link_ends
from forge_dagster.ontology.versions.record_migration import successor_properties
from forge_dagster.ontology.versions.spec import TargetKey
from forge_dagster.pipeline.table_registry import AlreadyReportedError, TableRegistry


@dataclass(frozen=True)
class DeclaredType:
    """One view of an object type or a link. A link's ends appear as two references, which together are its key."""

    spec: ObjectType | Link

    @property
    def is_link(self) -> bool:
        return isinstance(self.spec, Link)

    @property
    def keyword(self) -> str:
        """The key that names it in YAML, both in its own document and in a mapping."""
        return "link" if self.is_link else "object"

    @property
    def name(self) -> str:
        return self.spec.link if isinstance(self.spec, Link) else self.spec.object

    @property
    def namespace(self) -> Namespace:
        return Namespace.LINKS if self.is_link else Namespace.OBJECTS

    @property
    def table(self) -> str:
        return self.namespace.table(self.name)

    @property
    def location(self) -> Location:
        return self.spec.at(self.keyword)

    @property
    def keys(self) -> tuple[str, ...]:
        return LINK_ENDS if isinstance(self.spec, Link) else (self.spec.key,)

    @property
    def identity(self) -> Identity | None:
        return self.spec.identity if isinstance(self.spec, ObjectType) else None

    @property
    def properties(self) -> dict[str, Property]:
        between = self.spec.between if isinstance(self.spec, Link) else ()
        return with_link_ends(between, self.spec.properties)

    def at(self, name: str, *path: str | int) -> Location:
        """Return where a property, or a value inside its declaration, is written."""
        if self.is_link and name in LINK_ENDS:
            return self.spec.at("between")
        return self.spec.at("properties", name, *path)

    def validate_key(self) -> None:
        """Raise unless the key is a property that can be one. A link must not declare its ends again."""
        if isinstance(self.spec, Link):
            diagnostics = Diagnostics()
            for end in self.spec.properties.keys() & set(LINK_ENDS):
                location = self.spec.at("properties", end)
                diagnostics.error(f"Every link has {end} already.", location, "Remove it here.")
            diagnostics.raise_if_errors()
            return
        key = self.properties.get(self.spec.key)
        if key is None:
            raise unknown_property_error(self.name, self.spec.key, self.spec.at("key"), self.properties)
        if key.many:
            raise InvalidError(
                f"{self.spec.key} is the key, so it cannot have many: true.",
                self.at(self.spec.key, "many"),
                "Choose another key. To join the records that share any of these values, list it in identity.keys.",
                code=ErrorCode.INVALID_SETTING,
                fields={"type": self.name, "setting": "key"},
            )
        if key.derived is not None or not key.property_type.can_be_key:
            raise InvalidError(
                f"A {'derived property' if key.derived else key.type} cannot be the key.",
                self.spec.at("key"),
                "Map the key as text or an integer. A mapping can compute it with sql.",
                code=ErrorCode.INVALID_SETTING,
                fields={"type": self.name, "setting": "key"},
            )


@dataclass
class Ontology:
    """All object types and many-to-many links of a project. The compiler fills in the last two fields."""

    names: TableRegistry
    #: By table.
    types: Mapping[str, DeclaredType]
    #: The table of each one-to-one link, by the names of the type and the reference that store it.
    one_to_one: dict[tuple[str, str], str] = field(default_factory=dict)
    #: The versions of each type, by table. A type with an invalid key or migration is missing.
    versions: dict[str, list[TypeVersion]] = field(default_factory=dict)

    def object_type(self, name: str, location: Location) -> DeclaredType:
        """Return the object type that a document names at some location, or raise."""
        table = Namespace.OBJECTS.table(name)
        if table in self.types:
            return self.types[table]
        if self.names.is_broken(table):
            raise AlreadyReportedError
        hint = suggest(name, (declared.name for declared in self.types.values() if not declared.is_link))
        message = f'There is no object type "{name}".'
        raise InvalidError(message, location, hint, code=ErrorCode.UNKNOWN_NAME, fields={"type": name})

    def target_key(self, name: str, location: Location) -> TargetKey:
        """Return the key of the object type that a reference points to."""
        target = self.object_type(name, location)
        key = target.properties.get(target.keys[0])
        if key is None or key.property_type.storage is None:
            # `DeclaredType.validate_key` reports this.
            raise AlreadyReportedError
        return TargetKey(key=target.keys[0], stored=key.storage_type)

    def resolve_version(
        self, written: str, location: Location, user: str, namespace: Namespace = Namespace.OBJECTS
    ) -> tuple[str, TypeVersion]:
        """Return the type's name and the version that a text such as `Customer@2` means.

        `user` describes who names it, such as "the action move", for the error if that version is retired.
        """
        name, _, number = written.partition("@")
        if namespace is Namespace.OBJECTS:
            self.object_type(name, location)
        versions = self.versions.get(namespace.table(name))
        if versions is None:
            raise AlreadyReportedError
        newest = f"{name}@{len(versions)}"
        if not number:
            raise InvalidError(f"This has to name a version of {name}.", location, f"Write {newest}.")
        version = next((version for version in versions if str(version.number) == number), None)
        if version is None:
            raise InvalidError(
                f'{name} has no version "{number}".',
                location,
                f"The newest is {newest}.",
                code=ErrorCode.UNKNOWN_NAME,
                fields={"type": name, "version": number},
            )
        self.names.resolve(namespace.table(written), location, user)
        return name, version

    def successors(self, table: str, number: int, name: str) -> list[str]:
        """Return the properties of the current version that are made from a property of an earlier one."""
        return successor_properties(self.versions[table][number - 1 :], [name])

    def compile_reference_link(self, link: Link) -> ReferenceLink:
        """Validate the `via` of a link and compile it. A one-to-one link is noted in `one_to_one`."""
        start, end = (self.object_type(name, link.at("between", index)) for index, name in enumerate(link.between))
        location = link.at("via")
        holder_name, _, reference = (link.via or "").rpartition(".")
        _validate_holder(link, holder_name)
        if holder_name == end.name:
            holder, target, columns = end, start, (reference, *end.keys)
        else:
            holder, target, columns = start, end, (*start.keys, reference)

        spec = holder.properties.get(reference)
        if spec is None:
            raise unknown_property_error(holder.name, reference, location, holder.properties)
        if spec.to != target.name:
            hint = f"Declare it as {{type: reference, to: {target.name}}}."
            raise InvalidError(f"{link.via} is no reference to {target.name}.", location, hint)
        if link.cardinality == "one_to_one":
            if spec.derived is not None:
                raise InvalidError(f"{link.via} is derived, so it cannot be kept one to one.", location, "Map it.")
            self.one_to_one[holder.name, reference] = Namespace.LINKS.table(link.link)
        return ReferenceLink(holder.table, columns, link.between)


def _validate_holder(link: Link, holder_name: str) -> None:
    """Raise unless this type can store the link: either end of a one-to-one link, and otherwise the "many" end."""
    start, end = link.between
    allowed = link.between if link.cardinality == "one_to_one" else (end,)
    if holder_name in allowed:
        return
    if holder_name == start:
        message = f"{link.link} goes from one {start} to many {end}, so {end} holds it."
        hint = f"Write between: [{end}, {start}], or name another reference."
    else:
        message = f'"{link.via}" is no property of {" or ".join(allowed)}.'
        hint = "Write TYPE.PROPERTY."
    fields = {"link": link.link, "setting": "via"}
    raise InvalidError(message, link.at("via"), hint, code=ErrorCode.INVALID_SETTING, fields=fields)
