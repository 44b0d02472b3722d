'''Writes the module `models`: a dataclass for each type version, each link with properties and each query's rows.

@dataclass(frozen=True, kw_only=True)
class ProductV2:
    key: str
    price: Decimal | None
    """In EUR."""

    class props:
        price: runtime.Number[ProductV2, Decimal] = runtime.Number("price", Decimal)
'''

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from forge_dagster.api.client.source import INDENT, Scope, bracketed, class_name, docstring, separated, string
from forge_dagster.api.schemas import about_property
from forge_dagster.api.surface import LinkVersionSurface, QuerySurface, Surface, VersionSurface
from forge_dagster.core.datatypes import INSTANT, decimal_digits, nested_parts
from forge_dagster.ontology.model import PropertyDef

#: By DuckDB type. The API gives any other single value as text.
_HINTS = {
    "BOOLEAN": "bool",
    "DOUBLE": "float",
    "FLOAT": "float",
    "DATE": "dt.date",
    INSTANT: "dt.datetime",
    **dict.fromkeys(("TIMESTAMP", "TIMESTAMP_S", "TIMESTAMP_MS", "TIMESTAMP_NS"), "dt.datetime"),
    **dict.fromkeys(("TIME", "TIME WITH TIME ZONE"), "dt.time"),
    "INTERVAL": "dt.timedelta",
    "UUID": "UUID",
    # A geometry is GeoJSON, and other bytes are Base64.
    "BLOB": "Any",
}
_GEOMETRY = "runtime.Geometry"


@dataclass(frozen=True)
class _Field:
    #: What the API calls it.
    name: str
    hint: str
    description: str = ""


class Models:
    """The definitions of the module, and their names."""

    def __init__(self, surface: Surface, taken: Iterable[str]) -> None:
        self._scope = Scope(taken)
        self._enums: dict[tuple[str, tuple[str, ...]], str] = {}
        self._classes: list[list[str]] = []
        #: All that the module defines.
        self.names: list[str] = []

        defaults = [version for version in surface.versions if version.is_default]
        aliases = self._scope.add_all(version.type for version in defaults)
        self.names += aliases.values()
        #: The class of each type and version.
        self.objects = {(each.type, each.number): self._name(f"{each.type}V{each.number}") for each in surface.versions}
        self._aliases = [f"{aliases[each.type]} = {self.objects[each.type, each.number]}" for each in defaults]
        for version in surface.versions:
            self._add_object(version)

        #: The class of each link and version that has properties. That of the newest has no number in its name.
        self.links: dict[tuple[str, int], str] = {}
        for link in {link.name: link for version in surface.versions for link in version.links}.values():
            for each in link.versions:
                if each.properties:
                    self._add_link(link.name, each, is_newest=each is link.versions[-1])

        #: The class of each query whose columns are known.
        self.rows = {each.query.spec.query: self._add_row(each) for each in surface.queries if each.columns}

    def lines(self) -> list[str]:
        enums = [
            line
            for (_, values), name in self._enums.items()
            for line in bracketed(f"{name} = Literal[", list(map(string, values)), "]", depth=0)
        ]
        return separated([enums, *self._classes, self._aliases], 2)

    def _name(self, wanted: str) -> str:
        self.names.append(self._scope.add(wanted))
        return self.names[-1]

    # Type hints

    def hint(self, owner: str, prop: PropertyDef, module: str = "") -> str:
        """Return the type of a property or a parameter. An enum is named after its `owner`, and is in `module`."""
        element = self._element_hint(owner, prop, module)
        return f"list[{element}]" if prop.many else element

    def _element_hint(self, owner: str, prop: PropertyDef, module: str = "") -> str:
        if prop.property_type.is_wkb:
            return _GEOMETRY
        if prop.values:
            enum = class_name(owner, prop.name), prop.values
            if enum not in self._enums:
                self._enums[enum] = self._name(enum[0])
            return module + self._enums[enum]
        return self._column_hint(class_name(owner, prop.name), prop.element.type)

    def _column_hint(self, name: str, type_: str) -> str:
        """Return the type for a DuckDB type. A struct in it becomes a dataclass of this name."""
        kind, parts = nested_parts(type_)
        if kind == "list":
            return f"list[{self._column_hint(name, parts[0][1])} | None]"
        if kind == "map":
            return f"dict[str, {self._column_hint(name, parts[1][1])} | None]"
        if kind == "struct":
            return self._add_record(name, "", dict(parts))
        if decimal_digits(type_):
            return "Decimal"
        if type_.endswith(("INT", "INTEGER")):
            return "int"
        return _GEOMETRY if type_.startswith("GEOMETRY") else _HINTS.get(type_, "str")

    # Classes

    def _field(self, owner: str, prop: PropertyDef, descriptions: Mapping[str, str], *, is_key: bool = False) -> _Field:
        hint = self.hint(owner, prop)
        description = f"{descriptions.get(prop.name, '')} {about_property(prop)}"
        return _Field(prop.name, hint if is_key or prop.many else f"{hint} | None", description)

    def _attributes(self, names: Iterable[str], taken: Iterable[str] = ()) -> dict[str, str]:
        return Scope([*self.names, *taken]).add_all(names)

    def _dataclass(self, name: str, description: str, fields: Sequence[_Field]) -> list[str]:
        return _class_lines(name, description, _field_lines(fields, self._attributes(each.name for each in fields)))

    def _add_record(self, wanted: str, description: str, columns: Mapping[str, str]) -> str:
        name = self._name(wanted)
        fields = [
            _Field(column, f"{self._column_hint(class_name(name, column), type_)} | None")
            for column, type_ in columns.items()
        ]
        self._classes.append(self._dataclass(name, description, fields))
        return name

    def _add_row(self, surface: QuerySurface) -> str:
        query = surface.query.spec.query
        return self._add_record(class_name(query, "Row"), f"A row of the query {query}.", surface.columns or {})

    def _add_link(self, link: str, version: LinkVersionSurface, *, is_newest: bool) -> None:
        name = self._name(class_name(link, "Link") + ("" if is_newest else f"V{version.number}"))
        self.links[link, version.number] = name
        fields = [self._field(name, prop, version.descriptions) for prop in version.properties]
        self._classes.append(self._dataclass(name, f"The properties of a link {link}.", fields))

    def _add_object(self, version: VersionSurface) -> None:
        name = self.objects[version.type, version.number]
        fields = [
            self._field(name, prop, version.descriptions, is_key=version.has_keys and prop is version.properties[0])
            for prop in version.properties
        ]
        attributes = self._attributes((prop.name for prop in version.properties), taken=("key", "props"))
        key = [f"{INDENT}key: str"] if version.has_keys else []
        props = [
            f"{INDENT}class props:",
            *docstring("The properties, for filters, orderings and metrics.", depth=2),
            *([""] if fields else []),
            *(line for prop in version.properties for line in self._property_lines(name, attributes[prop.name], prop)),
        ]
        body = separated([key + _field_lines(fields, attributes), props], 1)
        description = version.description or f"Version {version.number} of {version.type}."
        self._classes.append(_class_lines(name, description, body))

    def _property_lines(self, owner: str, attribute: str, prop: PropertyDef) -> list[str]:
        element = self._element_hint(owner, prop)
        if prop.many:
            kind = "Many"
        else:
            kinds = {"str": "Text", "int": "Number", "float": "Number", "Decimal": "Number", _GEOMETRY: "Property"}
            kind = kinds.get(element, "Value")
        parameters = owner if kind == "Text" else f"{owner}, {element}"
        start = f"{attribute}: runtime.{kind}[{parameters}] = runtime.{kind}("
        return bracketed(start, [string(prop.name), element], ")", depth=2)


def _field_lines(fields: Iterable[_Field], attributes: Mapping[str, str]) -> list[str]:
    lines = []
    for field in fields:
        attribute = attributes[field.name]
        if attribute == field.name:
            lines.append(f"{INDENT}{attribute}: {field.hint}")
        else:
            lines += bracketed(f"{attribute}: Annotated[", [field.hint, string(field.name)], "]", depth=1)
        lines += docstring(field.description, depth=1)
    return lines


def _class_lines(name: str, description: str, body: list[str]) -> list[str]:
    head = ["@dataclass(frozen=True, kw_only=True)", f"class {name}:"]
    return head + separated([docstring(description, depth=1), body], 1)
